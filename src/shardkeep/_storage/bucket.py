"""Requests to one bucket. Transient faults are retried, and the retries end early enough to report the cause."""

from __future__ import annotations

import math
import os
import random
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from shardkeep._errors import CheckpointError
from shardkeep._storage.cloud_errors import Fault, diagnose, redact
from shardkeep._storage.cloud_settings import cloud_environment, settings_for

T = TypeVar("T")

SCHEMES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}

# These are fractions of `timeout`. A request must report its fault before the other ranks time out on this one.
_RETRY_SHARE, _REQUEST_SHARE = 0.8, 0.22
_SIGNATURE_LIFE = 600.0  # obstore retries a part with its first signature, which S3 accepts for 15 minutes.
_MOST_CACHED = 16
_QUICK_ACTIONS = ("read", "examine")  # these are one request each; the last page of a listing is none
_USUAL_LATENCY = 0.03  # seconds; of a cloud's store, from its own region

_buckets: dict[tuple[object, ...], Bucket] = {}
_used_in: int | None = None


class Bucket:
    def __init__(self, scheme: str, name: str, options: Mapping[str, Any], timeout: float) -> None:
        try:
            import obstore.store
        except ImportError:
            raise CheckpointError(f"{scheme}:// paths need obstore: pip install 'shardkeep[cloud]'.") from None
        self.scheme, self.name, self.timeout = scheme, name, min(timeout, 1e6)
        #: Whether the store refuses to create a name twice. It is None until a write has tested that.
        self.creates_once: bool | None = None
        self._has_answered = False
        self._quickest: float | None = None
        self._options = options  # This keeps alive the objects whose addresses are in the cache's key.
        self._settings = settings = settings_for(scheme, options)
        self.retry_seconds, self.longest_pause = _RETRY_SHARE * self.timeout, min(15.0, self.timeout / 20)
        limit = timedelta(seconds=min(300.0, max(_REQUEST_SHARE * self.timeout, min(2.0, 0.42 * self.timeout))))

        def build(retries: int, limit: timedelta) -> Any:
            pauses = {"init_backoff": min(0.1, self.longest_pause / 2), "max_backoff": self.longest_pause}
            return getattr(obstore.store, SCHEMES[scheme])(
                name,
                config=settings.config,
                client_options={"timeout": limit, "connect_timeout": min(limit, timedelta(seconds=10))}
                | settings.client_options,
                retry_config={
                    "max_retries": retries,
                    "retry_timeout": timedelta(seconds=min(self.retry_seconds, _SIGNATURE_LIFE)),
                    "backoff": {"base": 2} | {key: timedelta(seconds=value) for key, value in pauses.items()},
                },
                credential_provider=settings.credential_provider,
            )

        self._build = build
        try:
            # obstore retries neither a cut listing nor a create-only put, and does retry a 501. So `request` does
            # the retries, except of the parts of an upload, which only obstore can reach.
            self._store, self.uploader = build(0, limit), build(1_000_000, limit)
        except Exception as error:
            cause = redact(str(error).partition("\n")[0], settings.secrets).rstrip(".")
        else:
            return
        raise CheckpointError(f"The settings for {scheme}://{name} are not valid: {cause}. Check storage_options.")

    @property
    def latency(self) -> float:
        """The seconds that the quickest answer took. Slower ones tell of their size or of a queue, not of distance."""
        return _USUAL_LATENCY if self._quickest is None else self._quickest

    def shares_store_with(self, other: Bucket) -> bool:
        mine, theirs = ((each.scheme, each.name, each._settings.config) for each in (self, other))
        return mine == theirs

    def request(
        self,
        action: str,
        path: str,
        send: Callable[[Any], T],
        answers: Mapping[int, T] | None = None,
        *,
        optional: bool = False,
    ) -> T:
        """Return `send(store)`, which must be safe to repeat. `answers` maps expected HTTP statuses to results.

        An `optional` request is retried only briefly, so one that timed out is not sent again.
        """
        check_process()
        retries = Retries(self, action, path, share=1 / 8 if optional else 1)
        while True:
            started = time.monotonic()
            try:
                result = send(self._store)
                self._has_answered = True
                self._note_latency(action, started)
                return result
            except CheckpointError:
                raise
            except Exception as error:  # The error is not chained, because its text may hold credentials.
                fault = self.diagnose(error)
            if answers and fault.status in answers and not fault.transient:
                self._note_latency(action, started)
                return answers[fault.status]
            retries.wait(fault)

    def _note_latency(self, action: str, started: float) -> None:
        if action in _QUICK_ACTIONS:
            self._quickest = min(time.monotonic() - started, self._quickest or math.inf)

    def diagnose(self, error: Exception) -> Fault:
        return diagnose(error, self.scheme, self.name, self._settings.secrets, self._has_answered)

    def probe(self, key: str) -> Fault:
        """Return why an upload is stuck, from one quick request. obstore reports nothing before it tries to abort."""
        try:
            self._build(0, timedelta(seconds=min(2.0, self.timeout / 20))).head(key)
        except Exception as error:
            if (fault := self.diagnose(error)).transient:
                return fault
        return Fault("the store takes no more data: it is throttling, stalled or cut off", transient=True)


class Retries:
    """The backoff of one piece of work, from now until its `share` of the bucket's time for retries has passed."""

    def __init__(self, bucket: Bucket, action: str, path: str, share: float = 1) -> None:
        self.started, self.count = time.monotonic(), 0
        self._doing, self._seconds = f"{action} {path}", share * bucket.retry_seconds
        self._pause, self._longest_pause = 0.05, bucket.longest_pause

    def wait(self, fault: Fault) -> None:
        """Pause before the next attempt, or raise if there is to be none."""
        left = self.started + self._seconds - time.monotonic()
        if not fault.transient or left <= 0:
            raise self.refusal(fault)
        self._pause = min(2 * self._pause, self._longest_pause)
        time.sleep(min(_jitter.uniform(self._pause / 2, self._pause), left))
        self.count += 1

    def refusal(self, fault: Fault) -> CheckpointError:
        retries = f" and {self.count} {'retry' if self.count == 1 else 'retries'}" * bool(self.count)
        tried = f" Gave up after {time.monotonic() - self.started:.1f} s{retries}; a larger timeout waits longer."
        return CheckpointError(f"Cannot {self._doing}: {fault.cause}.{tried * fault.transient}")


_jitter = random.SystemRandom()  # It leaves the training's random stream alone, and differs between seeded ranks.


def check_process() -> None:
    global _used_in
    _used_in = _used_in or os.getpid()
    if _used_in != os.getpid():
        raise CheckpointError(
            "This process was forked from one that had used an object store, and obstore would hang in it. Start it "
            "with the 'spawn' or 'forkserver' method."
        )


def bucket_for(scheme: str, name: str, options: Mapping[str, Any] | None, timeout: float) -> Bucket:
    """Return a cached `Bucket`, so that calls with equal settings share their connections and credentials."""
    if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
        raise CheckpointError(f"storage_options must be a dict with str keys, not this {type(options).__name__}.")
    options = dict(options or {})
    provider = id(options.get("credential_provider"))
    key = (scheme, name, repr(options), provider, repr(cloud_environment()), timeout, os.getpid())
    if (bucket := _buckets.get(key)) is None:
        if len(_buckets) >= _MOST_CACHED:
            _buckets.clear()
        bucket = _buckets[key] = Bucket(scheme, name, options, timeout)
    return bucket
