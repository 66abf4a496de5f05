"""Three small tasks. As a script, it runs them with stock kfp.local."""

from kfp import dsl


@dsl.component(base_image="python:3.11", install_kfp_package=False)
def add(number: int) -> int:
    return number + 1


@dsl.pipeline
def three() -> int:
    return add(number=add(number=add(number=0).output).output).output


if __name__ == "__main__":
    from kfp import local

    local.init(local.SubprocessRunner(use_venv=False))
    assert three().output == 3
