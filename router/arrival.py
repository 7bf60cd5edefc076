"""What is known of an HTTP request from its first byte to its last."""

import re
import secrets
import time

# It is copied to headers and to every process's log.
_SANE_ID = re.compile(r"[A-Za-z0-9._:/+=@-]{1,128}")


class Arrival:
    def __init__(self, offered_id: str) -> None:
        self.at = time.monotonic()
        self.status = 0  # of its answer, or of the error that ended its stream
        self.code: str | None = None  # of that error
        self._named_by_client = bool(_SANE_ID.fullmatch(offered_id))
        self.id = offered_id if self._named_by_client else f"req-{secrets.token_hex(12)}"

    def name_after(self, answer_id: str) -> None:
        """So that an answer's body is enough to find its lines in the logs."""
        if not self._named_by_client:
            self.id = answer_id
