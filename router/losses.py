"""Counts the workers that a request has lost, and so may have killed."""

from ..wire import worker_pb2 as pb


class Losses:
    def __init__(self) -> None:
        self.count = 0
        self._ranks: dict[tuple[str, int], set[str]] = {}  # by group and epoch

    def add(self, worker_id: str, report: pb.Report) -> None:
        """Ranks that go together are one loss, though a request may be tried on each in turn."""
        roster = report.roster
        lost = self._ranks.setdefault((roster.group or worker_id, roster.epoch), set())
        self.count += not lost or worker_id in lost
        lost.add(worker_id)
