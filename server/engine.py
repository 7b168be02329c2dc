"""Continuous batching: each pass takes a token of every reply under way, and a share of every prompt."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..cache.model_cache import CacheGroup, KimiK3Cache
from ..cache.prefixes import PrefixStore
from ..inference.prompt_images import PromptImages
from .errors import ApiError
from .sampling import Choice, Sampler

logger = logging.getLogger("uvicorn.error")
MOST_WAITING_PIXELS = 2 << 30  # bytes


class Listener(Protocol):
    """Called on the engine's thread."""

    def take(self, choice: Choice) -> bool:
        """Returns whether the reply goes on."""

    def fail(self, error: ApiError) -> None: ...


@dataclass(eq=False)
class Job:
    ids: list[int]  # the prompt, and then the reply so far
    sampler: Sampler
    listener: Listener
    images: PromptImages | None = None
    leader: Any = None  # a job with the same prompt, which reads it for both
    has_replied: bool = False
    is_cancelled: bool = False
    is_suspect: bool = False  # it was in a pass that failed, and so goes alone up to its next token
    cached_tokens: int = 0
    cache: Any = None

    @property
    def unseen(self) -> int:
        return len(self.ids) - self.cache.get_seq_length()


class Engine:
    """Any thread may `submit`, and one calls `run`."""

    def __init__(self, model: Any, prefixes: PrefixStore, max_batch: int, max_queue: int, chunk: int) -> None:
        self.model = model
        self.prefixes = prefixes
        self.max_batch = max_batch
        self.max_queue = max_queue
        self.chunk = chunk
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.changed, self.is_stopped = threading.Condition(), False
        self.is_in_pass = False

    def check_room(self, count: int = 1) -> None:
        if self.is_stopped:
            raise ApiError(503, "The server is shutting down", code="shutting_down")
        if count > (most := self.max_batch + self.max_queue):
            raise ApiError(400, f"This server takes up to {most} choices at a time, not {count}", "n")
        pixels = sum(x.nbytes for job in list(self.waiting) if job.images for x in job.images.patches)
        if len(self.waiting) + len(self.running) + count > most or pixels > MOST_WAITING_PIXELS:
            raise ApiError(
                503, f"The queue is full, with {len(self.waiting)} waiting. Try again later", code="queue_full"
            )

    def submit(self, jobs: Sequence[Job]) -> None:
        with self.changed:
            self.check_room(len(jobs))
            self.waiting += jobs
            self.changed.notify()

    def cancel(self, jobs: Sequence[Job]) -> None:
        with self.changed:
            for job in jobs:
                job.is_cancelled = True
                if job in self.waiting:
                    self.waiting.remove(job)

    def stop(self) -> None:
        with self.changed:
            self.is_stopped = True
            self.changed.notify()

    def run(self) -> None:
        """Until `stop`, or an exception such as a signal handler's. Every job that is left is told."""
        try:
            with torch.inference_mode():
                while self.admit():
                    self.step()
        finally:
            self.stop()
            for job in *self.running, *list(self.waiting):
                job.listener.fail(ApiError(503, "The server is shutting down", code="shutting_down"))

    def admit(self) -> bool:
        """Wait for work. One job always runs, and others while their caches fit: the newest may have to start again."""
        with self.changed:
            while not (self.running or self.waiting or self.is_stopped):
                self.changed.wait(0.2)  # a signal's handler cannot notify
            while len(self.running) > 1 and not self.fit(self.running):
                self.waiting.appendleft(job := self.running.pop())
                job.cache = None
            while self.waiting and len(self.running) < self.max_batch:
                if self.running and not self.fit([*self.running, self.waiting[0]]):
                    break
                self.running.append(self.waiting[0])
                self.waiting.popleft()
        return not self.is_stopped

    def fit(self, jobs: Sequence[Job]) -> bool:
        return self.model.base_model.runtime.fits([len(job.ids) for job in jobs])

    def step(self) -> None:
        for job in list(self.running):
            if job.is_cancelled:
                self.guarded(job, self.finish)
            elif job.cache is None and not (job.leader in self.running and not job.leader.has_replied):
                self.guarded(job, self.start)
        if not (counts := self.share_out()):
            return
        try:
            self.is_in_pass = True
            logits = self.forward(counts)
        except Exception as error:
            # A signal that lands in a library may come out as any error.
            return None if self.is_stopped else self.recover(list(counts), error)
        finally:
            self.is_in_pass = False
        for job in counts:
            self.guarded(job, self.advance, None if job.unseen else next(logits))

    def guarded(self, job: Job, action: Callable[..., None], *arguments: object) -> None:
        try:
            action(job, *arguments)
        except Exception as error:
            self.recover([job], error)

    def recover(self, jobs: Sequence[Job], error: Exception) -> None:
        """A failed pass leaves its caches half updated. Each job starts again alone, which shows whose fault it was."""
        logger.error("A step of %d requests failed", len(jobs), exc_info=error)
        for job in jobs:
            job.cache, job.is_suspect = None, True
        if len(jobs) == 1:
            self.running.remove(jobs[0])
            jobs[0].listener.fail(ApiError(500, f"The request failed: {type(error).__name__}: {error}"))

    def start(self, job: Job) -> None:
        ids, job.cache = torch.tensor([job.ids]), KimiK3Cache(self.model.config)
        self.prefixes.resume(job.cache, (job.images.tokens(ids) if job.images else ids)[0])
        job.cached_tokens = job.cached_tokens if job.has_replied else job.cache.get_seq_length()

    def share_out(self) -> dict[Job, int]:
        """The shortest prompts go first, so that none waits for a long one. The oldest keeps a quarter of the chunk."""
        jobs = [job for job in self.running if job.cache is not None]
        jobs = [job for job in jobs if job.is_suspect][:1] or jobs
        counts = {job: 1 for job in jobs if job.unseen == 1}
        if prompts := [job for job in jobs if job.unseen > 1]:
            base = self.model.base_model
            room = base.runtime.chunk_size(base.device, 1, self.chunk, max(len(job.ids) for job in prompts))
            counts[prompts[0]] = min(prompts[0].unseen, -(-room // 4))
            room -= counts[prompts[0]]
            for job in sorted(prompts, key=lambda job: job.unseen):
                if more := min(room, job.unseen - counts.get(job, 0)):
                    counts[job], room = counts.get(job, 0) + more, room - more
        return counts

    def forward(self, counts: dict[Job, int]) -> Any:
        """The logits of each job that has no token left to feed, in turn."""
        starts = [job.cache.get_seq_length() for job in counts]
        spans = [job.ids[start : start + count] for (job, count), start in zip(counts.items(), starts, strict=True)]
        ids = torch.tensor([[token for span in spans for token in span]], device=self.model.device)
        inputs: dict[str, Any] = {"input_ids": ids}
        if any(job.images for job in counts):
            pieces = zip(counts, ids.split(list(counts.values()), dim=1), starts, strict=True)
            embeds, tokens = zip(*(self.embed(job, own, start) for job, own, start in pieces), strict=True)
            inputs = {"inputs_embeds": torch.cat(embeds, dim=1), "tokens": torch.cat(tokens, dim=1)}
        if len(counts) == 1:
            inputs |= {"cache": next(iter(counts)).cache, "logits_to_keep": 1}
        else:
            ends = torch.tensor(list(counts.values())).cumsum(0) - 1
            wanted = ends[torch.tensor([job.unseen == count for job, count in counts.items()])]
            inputs |= {
                "cache": CacheGroup([job.cache for job in counts], list(counts.values())),
                "logits_to_keep": wanted,
            }
        return iter(self.model(**inputs).logits[0].to("cpu", torch.float32))

    def embed(self, job: Job, ids: Tensor, start: int) -> tuple[Tensor, Tensor]:
        if job.images is not None:
            return job.images.embed(ids, start), job.images.tokens(ids, start)
        return self.model.get_input_embeddings()(ids), ids

    def advance(self, job: Job, logits: Tensor | None) -> None:
        if job.cache.marks:
            self.prefixes.keep(job.cache, is_finished=False)
        if logits is not None:
            for other in [] if job.has_replied else [x for x in self.running if x.leader is job and x.cache is None]:
                other.cache = job.cache.branch()
                self.guarded(other, self.advance, logits)
            job.is_suspect, job.has_replied, choice = False, True, job.sampler.choose(logits)
            job.ids.append(choice.token)
            if not job.listener.take(choice):
                self.finish(job)

    def finish(self, job: Job) -> None:
        """What a client that left has had computed is kept too, since it may well try again."""
        if job.cache is not None and job.cache.rows:
            self.prefixes.keep(job.cache)
        job.cache = job.images = None
        self.running.remove(job)
