"""The communicator of several ranks, which exchanges values through their group's store.

It runs on the group's key-value store, never on the group itself, so it works with any backend and
on any thread while training collectives go on. Rank 0 gathers and answers. Two rules keep the ranks
in step, however late any of them is:

- **Calls are counted.** A rank's nth call meets only the nth call of the others. If they have given
  up on that call, it fails for the late rank too.
- **Each round has one verdict**, in a key that can be set only once: rank 0's answer, or the first
  failure. A rank that is about to give up and finds an answer there takes the answer.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckptfast.errors import CoordinationError, logger
from ckptfast.ranks.communicator import (
    Communicator,
    Failure,
    Scatter,
    describe_failure,
    disagreement,
    name_ranks,
    rebuild_error,
)
from ckptfast.ranks.group_state import CallNumber, GroupState, store_of
from ckptfast.ranks.store_client import StoreClient, StoreError

_LEAVE_SECONDS = 5.0  # How long a rank that is leaving waits for the others.
_SMALL_GROUP = 64  # In a larger one, only rank 0 looks up who is missing.
_SHARED_KEYS = ("arrived", "heartbeats", "to_delete", "left", "subject")

Verdict = dict[str, Any]
"""It has one key: ``answer``, ``each`` (there is an answer for each rank), ``failure``, or
``sealed``, which rank 0 alone may replace with one of the others."""


class StoreCommunicator(Communicator):
    """A communicator of the ranks of ``group``, which must all open theirs in the same order.

    Building one waits for nobody. It may then be used on any one thread. An exception that leaves
    the ``with`` block is raised on the other ranks, by the call in which they wait. A wait fails
    after ``timeout`` seconds in which no rank arrives or calls ``heartbeat``.

    ``purpose`` names the call in messages. ``subject`` tells it from other calls of its kind.
    """

    def __init__(
        self,
        group: Any,
        purpose: str,
        timeout: float,
        subject: str = "",
        call: CallNumber | None = None,
    ) -> None:
        # Rank 0's may be the server, which a background save needs after destroy_process_group().
        self._store = store_of(group)
        self.rank, self.size = group.rank(), group.size()
        self.purpose = purpose
        self.group_state = GroupState.of(group)
        self._subject = f"{purpose} {subject}"
        self._timeout = timeout
        self._call = call or CallNumber()
        self._ordinal = self.group_state.count_communicator(self._call)
        self._client = self.group_state.acquire_client(self._store)
        self._client.patience = max(timeout, 1.0)
        self._round = 1  # The first whose answer this rank has not seen.
        self._failure: Failure | None = None  # The verdict of that round, if known.
        self._keys_to_delete: list[str] = []  # Once the next round shows that they were read.
        self._last_heartbeat = time.monotonic()
        self._joined = self._sealed = self._closed = False

    def exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        with self._connected():
            try:
                return self._exchange(value, decide)
            except CoordinationError:
                if not self._skip_missed_calls():
                    raise
        return self.exchange(value, decide)

    def _exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Run one round: send this rank's value, then answer (rank 0) or wait for the verdict."""
        client, own = self._client, self._round_key(f"in/{self.rank}")
        self._keys_to_delete += client.put({own: [self.purpose, value]})
        client.add(self._key("arrived"), 1)
        if self.rank == 0:
            return self._gather_and_answer(decide)
        verdict = self._wait(
            lambda: [v for v in self._poll()[0] if "sealed" not in v], self._missing_ranks
        )
        mine = self._round_key(f"out/{self.rank}")
        self._round += 1
        result = client.get([mine])[0] if "each" in verdict else verdict["answer"]
        with contextlib.suppress(StoreError):  # The others have their answer, so this rank must.
            self.group_state.count_ranks_on_node(client)
            client.delete(self._keys_to_delete)
            self._keys_to_delete = []
        return result

    def _gather_and_answer(self, decide: Callable[[list[Any]], Any]) -> Any:
        """On rank 0, wait for every rank's value, call ``decide``, and publish the verdict."""
        client = self._client

        def everyone() -> list[None]:
            arrived = client.add(self._key("arrived"), 0)
            self._poll()  # Those that have arrived may have given up since.
            return [None] * (arrived >= self._round * self.size)

        self._wait(everyone, self._missing_ranks)
        self.group_state.count_ranks_on_node(client)
        inputs = client.get([self._round_key(f"in/{rank}") for rank in range(self.size)])
        if message := disagreement([purpose for purpose, _ in inputs], "the call"):
            raise CoordinationError(message)
        spent = len(self._keys_to_delete)
        result = decide([value for _, value in inputs])
        client.delete(self._keys_to_delete[:spent])
        del self._keys_to_delete[:spent]
        verdict = {"answer": result}
        if isinstance(result, Scatter):
            own = {self._round_key(f"out/{rank}"): result[rank] for rank in range(1, self.size)}
            self._keys_to_delete += client.put(own)
            verdict, result = {"each": True}, result[0]
        self._raise_failure(self._propose(verdict))
        self._round, self._sealed = self._round + 1, False
        return result

    @property
    def plans(self) -> dict[str, Any]:
        return self.group_state.plans

    def post(self, name: str, value: Any, *, once: bool = False) -> None:
        with self._connected():
            key = self._key(f"post/{name}")
            if once:
                if self._client.add(f"{key}/claim", 1) > 1:
                    return
                self._keys_to_delete.append(f"{key}/claim")
            self._keys_to_delete += self._client.put({key: value})

    def fetch(self, name: str, rank: int) -> Any:
        with self._connected():
            return self._wait(lambda: self._poll(self._key(f"post/{name}"))[1], lambda: [rank])

    def heartbeat(self) -> None:
        now = time.monotonic()
        interval = min(self._timeout / 8, 1.0 + self.size / 1000)
        if now - self._last_heartbeat >= interval and not self._closed:
            self._last_heartbeat = now
            with self._connected():
                self._client.add(self._key("heartbeats"), 1)
                self._poll()

    def seal(self) -> None:
        with self._connected():
            self._raise_failure(self._propose({"sealed": True}))
            self._sealed = True

    @property
    def is_known_to_have_failed(self) -> bool:
        failure = self._failure
        return failure is not None and (not failure["sealed"] or failure["class"] is not None)

    def close(self, error: BaseException | None = None) -> None:
        """Leave, and pass ``error`` on to the other ranks. Only Ctrl-C makes it raise."""
        if self._closed:
            return
        self._closed, client = True, self._client
        client.patience = min(client.patience, _LEAVE_SECONDS)
        unreported = None if error is None or self._failure else describe_failure(error, self.rank)
        try:
            if unreported:
                if not self._joined:
                    self._join(min(self._timeout, 6 * _LEAVE_SECONDS))
                self._publish_failure(unreported)
                unreported = None
            if self._joined:
                if self.rank == 0:
                    self._wait_for_others_to_leave()
                self._leave(self._call.number)
        except (StoreError, CoordinationError):
            pass
        finally:
            if unreported:
                self._report_later(unreported)
            self.group_state.release_client(client)
            self._store = None

    def _key(self, name: str, number: int = 0) -> str:
        """Return the store key ``name`` of this communicator, or of its like in call ``number``."""
        return (
            f"ckptfast/{self.group_state.name}/{number or self._call.number}.{self._ordinal}/{name}"
        )

    def _round_key(self, name: str) -> str:
        """Return the store key ``name`` of the current round."""
        return self._key(f"{self._round}/{name}")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """Join the call if need be, and raise the block's store errors as ``CoordinationError``."""
        try:
            if not self._joined:
                self._join(self._timeout)
            yield
        except StoreError as error:
            raise CoordinationError(
                f"{self.purpose} failed: the process group's store {error}. Its host (rank 0, or "
                "the torchrun agent of rank 0) has probably died or frozen. Restart the job."
            ) from None

    def _join(self, patience: float) -> None:
        """Wait for the group's name, report earlier failures, and post this call's subject."""
        log_at = self._first_log_seconds()
        for waited in self._polling():
            if self.group_state.learn_name(self._client):
                break
            if waited > patience:
                error, failure = self._timeout_error([0])
                if not self._closed:
                    self._report_later(failure)
                    self._failure = failure
                raise error
            if waited > log_at:
                log_at *= 2
                self._log_wait([0], waited)
        while self.group_state.unreported_failures:
            with contextlib.suppress(IndexError):  # Another thread has taken the last.
                self.group_state.unreported_failures.pop(0)(self._client)
        self._client.put_first(self._key("subject"), self._subject)
        self._joined = True

    def _report_later(self, failure: Failure) -> None:
        """Leave this failure for the next call to publish, so that no late rank waits in vain."""

        def end(client: StoreClient) -> None:
            self._client, self._failure = client, None
            self._publish_failure(failure)
            self._leave(self._call.number)

        self.group_state.unreported_failures.append(end)

    def _skip_missed_calls(self) -> bool:
        """Move on past calls that this rank never made, if the subjects prove which it is in.

        That takes both: the others gave up on a call with another subject than this one, and have
        gone on to one with the same. A late rank finds its own subject, and stays where it is.
        """
        failure, client, number = self._failure, self._client, self._call.number + 1
        if not (self._joined and failure and self._round == self._ordinal == 1):
            return False
        if failure.get("call", self._subject) == self._subject:
            return False
        for waited in self._polling():
            subject, verdict = client.peek(self._key("subject", number), self._key("1/out", number))
            if subject == [self._subject]:
                break
            if any("call" in v.get("failure", ()) for v in verdict):
                number += 1
            elif waited > self._timeout:
                return False
        missed = range(self._call.number, number)
        if not self.group_state.skip_to(self._call, number):
            return False
        logger.warning(
            "rank %d missed %d collective calls that others made", self.rank, len(missed)
        )
        for each in missed:
            self._leave(each)
        self._failure = None
        return True

    def _polling(self) -> Iterator[float]:
        """Yield the seconds waited so far, for ever, sleeping longer between them as they grow."""
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            yield waited
            time.sleep(min(0.0002 + waited / 16 + self.size * 2e-5, 0.02 + self.size * 1e-4))

    def _poll(self, *keys: str) -> list[list[Any]]:
        """Return ``peek`` of this round's verdict and of ``keys``.

        Raise if the round has failed.
        """
        if self.rank == 0:
            self.group_state.announce_name(self._client)
        found = self._client.peek(self._round_key("out"), *keys)
        # What was posted before a failure still counts, so that timing does not decide whether
        # save_async raises that failure or its result() does.
        for verdict in () if any(found[1:]) else found[0]:
            self._raise_failure(verdict)
        return found

    def _raise_failure(self, verdict: Verdict) -> None:
        """If the verdict is a failure, remember it and raise it as an error."""
        if "failure" in verdict:
            self._failure = verdict["failure"]
            raise rebuild_error(verdict["failure"], self.purpose)

    def _propose(self, verdict: Verdict) -> Verdict:
        """Make this the round's verdict, unless it has one. Return the one that holds."""
        key = self._round_key("out")
        if self._sealed:
            self._keys_to_delete += self._client.put({key: verdict})
            return verdict
        holds: Verdict = self._client.put_first(key, verdict, self._keys_to_delete)
        if self.rank == 0 or "failure" in holds:
            self._keys_to_delete.append(key)
        return holds

    def _wait(self, look: Callable[[], list[Any]], missing: Callable[[], Sequence[int]]) -> Any:
        """Poll until ``look`` gives an item, and return it.

        After a timeout without any arrival or heartbeat, fail the round and blame ``missing()``.
        """
        progress, progress_at, log_at = None, 0.0, self._first_log_seconds()
        look_at = 0.0
        limit = self._timeout + (_LEAVE_SECONDS if self.rank and self.size > _SMALL_GROUP else 0)
        for waited in self._polling():
            if found := look():
                return found[0]
            if waited < look_at:
                continue
            look_at = waited + min(self._timeout / 20, 1.0)
            now = [self._client.add(self._key(name), 0) for name in ("arrived", "heartbeats")]
            if now != progress:
                progress, progress_at, log_at = now, waited, self._first_log_seconds()
            elif waited - progress_at > limit:
                # Of several, some may only be waiting for the one at fault, and about to name it.
                ranks = missing()
                if len(ranks) == 1 or waited - progress_at > limit + min(limit / 5, 3.0):
                    error, failure = self._timeout_error(ranks)
                    verdict = self._propose({"failure": failure})
                    self._raise_failure(verdict)
                    if "sealed" in verdict:
                        raise error
            elif waited - progress_at > log_at:
                log_at *= 2
                self._log_wait(missing(), waited - progress_at)

    def _first_log_seconds(self) -> float:
        """Return how long a wait lasts before it is first logged."""
        return min(self._timeout / 3, 30.0)

    def _log_wait(self, ranks: Sequence[int], seconds: float) -> None:
        logger.warning(
            "%s: rank %d has been waiting for %s for %.1f s",
            *(self.purpose, self.rank, name_ranks(ranks), seconds),
        )

    def _missing_ranks(self) -> Sequence[int]:
        """Return the ranks that have sent no value in this round, or else rank 0."""
        if self.rank and self.size > _SMALL_GROUP:
            return [0]
        return self._client.absent([self._round_key(f"in/{n}") for n in range(self.size)]) or [0]

    def _timeout_error(self, ranks: Sequence[int]) -> tuple[CoordinationError, Failure]:
        """Return the error for a wait on ``ranks`` that timed out, and its JSON for the others."""
        cause = "has not made this call, has died" if self._round == 1 else "has died"
        error = CoordinationError(
            f"{self.purpose} timed out: nothing was heard from {name_ranks(ranks)} for "
            f"{self._timeout:g} s. It {cause} or is stuck. Every rank of the group must make the "
            "call; if one is only slow, raise timeout=."
        )
        more = {"absent": len(ranks), "call": self._subject}
        return error, describe_failure(error, self.rank) | more

    def _publish_failure(self, failure: Failure) -> None:
        """Fail the first round that has no verdict yet, unless rank 0 has sealed it."""
        while self._failure is None:
            verdict = self._propose({"failure": failure | {"sealed": self._sealed}})
            self._failure = verdict.get("failure")
            if "sealed" in verdict and self.rank:
                break
            self._sealed = "sealed" in verdict  # Rank 0 was interrupted while it sealed.
            self._round += self._failure is None and not self._sealed

    def _wait_for_others_to_leave(self) -> None:
        """On rank 0, wait briefly for the others to leave the call, since it may host the store."""
        expected = self.size - 1 - (self._failure or {}).get("absent", 0)
        # Ranks that do not know the group's name yet can learn of a failure only while it stays.
        patience = (
            _LEAVE_SECONDS
            if self.group_state.known_to_all or not self._failure
            else 6 * _LEAVE_SECONDS
        )
        for waited in self._polling():
            self.group_state.announce_name(self._client)
            if self._client.add(self._key("left"), 0) >= expected:
                break
            if waited > min(self._timeout / 2, patience):
                break

    def _leave(self, number: int) -> None:
        """Count this rank out of call ``number``, once only. The last rank out deletes its keys."""
        client, to_delete = self._client, self._key("to_delete", number)
        if self._keys_to_delete:
            names, self._keys_to_delete = "".join(f"{key}\n" for key in self._keys_to_delete), []
            client.call(lambda store: store.append(to_delete, names))
        if client.add(self._key("left", number), 1) == self.size:
            keys = client.call(
                lambda store: store.get(to_delete) if store.check([to_delete]) else b""
            )
            client.delete([*keys.decode().split(), *(self._key(n, number) for n in _SHARED_KEYS)])
