"""How a change to a loaded model's files is told apart from a mere touch."""

import os
import threading

from helpers import until

from scheduler.models.file_change_detection import ModelFileWatcher


def test_a_touch_counts_as_a_change_if_the_content_could_not_be_read(tmp_path, monkeypatch):
    def fail(path):
        raise OSError("The disk did not answer.")

    path = tmp_path / "m.gguf"
    path.write_bytes(b"weights")
    model = ModelFileWatcher([path])
    with monkeypatch.context() as patch:
        patch.setattr("scheduler.models.file_change_detection._whole_digest", fail)
        model.note_loaded()
        until(lambda: all(thread.name != "digest" for thread in threading.enumerate()))
    os.utime(path, (0, 0))
    assert model.check_for_change()


def test_content_is_compared_whole_and_in_every_shard(tmp_path):
    shards = [tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2)]
    for shard in shards:
        shard.write_bytes(bytes(20 << 20))
    model = ModelFileWatcher(shards[:1])
    shards[0].touch()
    model.check_for_change()
    assert not model.may_have_changed
    model.note_loaded()
    until(lambda: all(thread.name != "digest" for thread in threading.enumerate()))
    for byte, changed in ((b"\1", True), (b"\0", False)):
        with shards[1].open("r+b") as file:
            file.seek(-5000, os.SEEK_END)  # The quick digest does not read this byte.
            file.write(byte)
        assert model.may_have_changed
        model.check_for_change()
        assert model.changed == model.may_have_changed == changed
    shards[0].unlink()
    os.mkfifo(shards[0])
    model.check_for_change()
    assert model.changed
