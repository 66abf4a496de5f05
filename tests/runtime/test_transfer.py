import io
import os
from pathlib import Path

import pytest

from trainpool.runtime.errors import Problem
from trainpool.runtime.system import transfer


@pytest.fixture
def packed():
    os.makedirs("from/empty")
    Path("from/a\nb é").write_bytes(b"contents" * 300_000)
    Path("from/run").touch(0o755)
    Path("from/link").symlink_to("../file")
    Path("from/loop").symlink_to(".")
    Path("file").write_text("one")
    files, stream = transfer.Transfer(transfer.below(["from", "file", "absent"])), io.BytesIO()
    files.send(stream.write)
    assert stream.tell() == files.length
    return stream.getvalue()


def test_files_folders_and_links_arrive(packed):
    transfer.receive(io.BytesIO(packed), ["to/folder", "to/file"])
    assert sorted(os.listdir("to/folder")) == ["a\nb é", "empty", "link", "run"]
    assert Path("to/folder/a\nb é").read_bytes() == b"contents" * 300_000
    assert Path("to/folder/link").read_text() == Path("to/file").read_text() == "one"
    assert os.stat("to/folder/run").st_mode & 0o100


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:1000], "cut off in a"),
        (lambda data: data.replace(b"contents", b"Contents", 1), "was damaged on its way"),
        (lambda data: data.replace(b'"a\\n', b'"x/../../a', 1), "outside"),
        (lambda data: data.replace(b'[0, "a', b'[-1, "a', 1), "outside"),
        (lambda data: data.replace(b'[0, "a', b'[2, "a', 1), "outside"),
        (lambda data: b"{}\n", "damaged"),
    ],
)
def test_damage_is_refused_and_leaves_no_part_of_a_file(packed, damage, message):
    with pytest.raises(Problem, match=message):
        transfer.receive(io.BytesIO(damage(packed)), ["to/folder", "to/file"])
    assert not list(Path().rglob(".trainpool-*"))


def test_a_file_whose_uri_was_taken_for_a_path_reaches_its_bucket():
    from trainpool.runtime.step.kept_files import move_to_buckets

    os.makedirs("gs://bucket/model")
    Path("gs://bucket/model/weights").write_text("trained")
    move_to_buckets(".", "mount")
    assert Path("mount/bucket/model/weights").read_text() == "trained"
