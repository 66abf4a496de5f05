"""To preview a Model output, KFP's executor imports torch and XGBoost, which takes seconds."""


def without_previews(component):
    """As `dsl.component(artifact_previews=False)`, for any component and any version of KFP."""
    component.component_spec.implementation.container.args.append("--disable_artifact_previews")
    return component
