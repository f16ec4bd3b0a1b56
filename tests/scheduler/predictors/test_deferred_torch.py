"""The predictor after a first `make run`, which leaves torch to be installed in the background."""

import queue
import sys
import threading

import numpy as np
import pytest

from scheduler.predictors import subprocess_main
from scheduler.predictors.distilbert_embeddings import EMBEDDING_SIZE
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.predictors.subprocess_messages import AnswerLength, Health, Predict, PredictorSetup


class ConstantEncoder:
    def __init__(self, threads):
        pass

    def embed(self, texts):
        return np.ones((len(texts), EMBEDDING_SIZE), np.float32)


class QueueChannel:
    def __init__(self):
        self.requests = queue.Queue()
        self.replies = queue.Queue()
        self.send = self.replies.put

    def receive(self, max_messages, timeout_s):
        try:
            return self.requests.get(timeout=0.01)
        except queue.Empty:
            return []

    def reply(self):
        return self.replies.get(timeout=60)

    def predicted_by(self, id):
        self.requests.put([Predict(id, PromptSummary(f"Question {id}", 10, 5))])
        return self.reply()[0].predictor_name


@pytest.mark.parametrize("succeeds", [True, False])
def test_lengths_are_predicted_while_torch_is_installed(succeeds, tmp_path, monkeypatch):
    script = tmp_path / "deferred/predictor"
    script.parent.mkdir()
    ending = 'rm "$0"' if succeeds else "exit 1"
    script.write_text(f"timeout 60 sh -c 'until [ -e {tmp_path}/go ]; do sleep .01; done';{ending}")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(subprocess_main, "DistilBertEncoder", ConstantEncoder)
    channel = QueueChannel()
    server = subprocess_main._PredictorServer(PredictorSetup("distilbert", "model", None), channel)
    threading.Thread(target=server.run, daemon=True).start()

    health = channel.reply()
    assert health.ok and "while torch is installed" in health.text
    assert channel.predicted_by(1) == "prompt-length"
    (tmp_path / "go").touch()
    health = channel.reply()
    channel.requests.put([AnswerLength(1, 50, censored=False)])
    if succeeds:
        assert health == Health(True, "distilbert")
    else:
        assert not health.ok and "background-install.log" in health.text
    assert channel.predicted_by(2) == ("distilbert" if succeeds else "prompt-length")
    channel.requests.put(None)
