"""Warnings about a checkpoint, in a form that the weight cache can store and repeat."""

import logging

log = logging.getLogger(__name__)


class LoadWarnings:
    """Gives one warning on each topic. Cached weights are not read, yet deserve the same ones."""

    def __init__(self, model: str) -> None:
        self.given: dict[str, str] = {}  # by topic
        self._model = model

    def warn(self, topic: str, problem: str) -> None:
        if topic not in self.given:
            self.given[topic] = problem
            log.warning("%s: %s", self._model, problem)
