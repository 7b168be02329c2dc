"""Continuous batching: each forward pass takes one token of every reply under way, and a chunk of the prompts."""

import bisect
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..cache.model_cache import CacheGroup, KimiK3Cache
from ..cache.prefixes import PrefixStore
from ..inference.prompt_images import PromptImages
from .errors import ApiError
from .sampling import SampledToken, Sampler

logger = logging.getLogger("uvicorn.error")

MAX_WAITING_PIXEL_BYTES = 2 << 30
MAX_WAITING_TOKENS = 1 << 25  # As Python's integers, these take 1.3 GB.
STOP_POLL_SECONDS = 0.2  # A signal handler cannot notify a condition, so an idle engine looks at `is_stopped` itself.
OLDEST_PROMPT_SHARE = 0.25  # The oldest prompt gets this much of each chunk, so that short ones cannot starve it.


class Listener(Protocol):
    """The receiver of a job's results. Its methods are called on the engine's thread."""

    def on_token(self, token: SampledToken) -> bool:
        """Take the reply's next token, and return whether the reply goes on."""

    def on_error(self, error: ApiError) -> None:
        """Take the error that has ended the job."""


@dataclass(eq=False)
class Job:
    """One sequence to generate. A request has a job for each of its choices."""

    token_ids: list[int]  # These are the prompt and then the reply so far.
    sampler: Sampler
    listener: Listener
    images: PromptImages | None = None
    leader: "Job | None" = None  # The leader has the same prompt, and feeds it to the model for both.
    has_replied: bool = False  # At least one token has been sampled.
    is_cancelled: bool = False
    must_run_alone: bool = False  # The job was in a pass that failed. This holds until its next token.
    num_reused_tokens: int = 0  # This many of the prompt's tokens came from the prefix store.
    cache: KimiK3Cache | None = None  # A job has one only from its start until it ends or has to start again.

    @property
    def started_cache(self) -> KimiK3Cache:
        """The cache of a job that is known to have started."""
        assert self.cache is not None
        return self.cache

    @property
    def num_pending(self) -> int:
        """The number of tokens that the model has yet to be fed."""
        return len(self.token_ids) - self.started_cache.get_seq_length()


Batch = dict[Job, int]  # The jobs of one pass, in order, each with the number of tokens that it feeds.


def shutdown_error() -> ApiError:
    return ApiError(503, "The server is shutting down", code="shutting_down")


class Engine:
    """Runs the jobs of all requests on one model. One thread calls `run`, and any thread may `submit` and `cancel`.

    Up to `max_batch` jobs run at once, and up to `max_queue` more wait. A pass takes up to `chunk_size` prompt tokens.
    """

    def __init__(
        self, model: PreTrainedModel, prefixes: PrefixStore, max_batch: int, max_queue: int, chunk_size: int
    ) -> None:
        self.model = model
        self.prefixes = prefixes
        self.prefix_budget = prefixes.budget  # The store has less than this while a request needs the memory.
        self.max_batch = max_batch
        self.max_queue = max_queue
        self.chunk_size = chunk_size
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # The oldest comes first. Only the engine's thread changes this list.
        self.condition = threading.Condition()  # It guards `waiting`, and wakes an idle engine.
        self.is_stopped = False
        self.is_in_pass = False  # A signal handler may raise only while this is true, when `condition` is not held.

    # For any thread

    def check_capacity(self, num_jobs: int = 1) -> None:
        """Raise unless the engine can take this many more jobs now."""
        if self.is_stopped:
            raise shutdown_error()
        max_jobs = self.max_batch + self.max_queue
        if num_jobs > max_jobs:
            raise ApiError(400, f"This server takes up to {max_jobs} choices at a time, not {num_jobs}", param="n")
        if len(self.waiting) + len(self.running) + num_jobs > max_jobs or self.is_queue_too_large():
            message = f"The queue is full, with {len(self.waiting)} waiting. Try again later"
            raise ApiError(503, message, code="queue_full")

    def is_queue_too_large(self) -> bool:
        """Tell whether the waiting jobs' tokens or pixels take too much memory."""
        jobs = list(self.waiting)  # The caller may not hold the lock, so this reads a copy of the queue.
        all_images = [job.images for job in jobs]
        pixel_bytes = sum(patches.nbytes for images in all_images if images is not None for patches in images.patches)
        num_tokens = sum(len(job.token_ids) for job in jobs)
        return pixel_bytes > MAX_WAITING_PIXEL_BYTES or num_tokens > MAX_WAITING_TOKENS

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue all the jobs, or raise and queue none."""
        with self.condition:
            self.check_capacity(len(jobs))
            self.waiting.extend(jobs)
            self.condition.notify()

    def cancel(self, jobs: Sequence[Job]) -> None:
        """Drop the jobs that wait. Those that run end at the next step."""
        with self.condition:
            for job in jobs:
                job.is_cancelled = True
                if job in self.waiting:
                    self.waiting.remove(job)

    def stop(self) -> None:
        with self.condition:
            self.is_stopped = True
            self.condition.notify()

    # Scheduling

    def run(self) -> None:
        """Work until `stop`, or an exception such as a signal handler's. Every job that is left then gets an error."""
        try:
            with torch.inference_mode():
                while self.admit_jobs():
                    self.step()
        finally:
            self.stop()
            for job in (*self.running, *list(self.waiting)):
                job.listener.on_error(shutdown_error())

    def admit_jobs(self) -> bool:
        """Wait for work and choose the jobs that run. Return false once the engine is stopped.

        One job always runs, and others do while their caches fit in memory. If the replies outgrow it, the newest job
        loses its cache and waits again. Only a job that runs alone takes memory from the prefix store.
        """
        self.prefixes.budget = self.prefix_budget
        with self.condition:
            while not (self.running or self.waiting or self.is_stopped):
                self.condition.wait(STOP_POLL_SECONDS)
            while len(self.running) > 1 and not self.caches_fit(self.running):
                newest = self.running.pop()
                self.waiting.appendleft(newest)
                newest.cache = None
            while self.waiting and len(self.running) < self.max_batch:
                if self.running and not self.caches_fit([*self.running, self.waiting[0]]):
                    break
                # In this order, a reader without the lock never finds the job in neither place.
                self.running.append(self.waiting[0])
                self.waiting.popleft()
        self.fit_prefixes()
        return not self.is_stopped

    def fit_prefixes(self) -> None:
        """Cut the prefix store, until the next step, to what the running jobs' caches leave of the host's budget."""
        runtime = self.model.base_model.runtime
        lengths = [len(job.token_ids) for job in self.running]
        if runtime.fits_on_host(lengths):
            return

        def is_too_large(budget: int) -> bool:
            self.prefixes.budget = budget
            return not runtime.fits_on_host(lengths)

        self.prefixes.budget = bisect.bisect_left(range(1, self.prefix_budget + 1), True, key=is_too_large)
        self.prefixes.evict()

    def caches_fit(self, jobs: Sequence[Job]) -> bool:
        return self.model.base_model.runtime.fits([len(job.token_ids) for job in jobs])

    def step(self) -> None:
        """End the cancelled jobs, start the new ones, run one pass, and sample a token for each job that needs one."""
        for job in list(self.running):
            if job.is_cancelled:
                self.isolate_errors(self.finish, job)
            elif job.cache is None and not self.awaits_leader(job):
                self.isolate_errors(self.start, job)

        batch = self.plan_batch()
        if not batch:
            return
        try:
            self.is_in_pass = True
            logits = self.forward(batch)
        except Exception as error:
            # The exception of a signal that lands in a library may come out as any error.
            if not self.is_stopped:
                self.recover(list(batch), error)
            return
        finally:
            self.is_in_pass = False

        for job in batch:
            job_logits = None if job.num_pending else next(logits)
            self.isolate_errors(self.advance, job, job_logits)

    def awaits_leader(self, job: Job) -> bool:
        """Tell whether another job is still feeding this one's prompt."""
        return job.leader is not None and job.leader in self.running and not job.leader.has_replied

    def plan_batch(self) -> Batch:
        """Choose the tokens of the next pass: one of each reply, and a chunk that the prompts share.

        After the oldest prompt's share, the shortest prompts go first, so that none waits for a long one.
        """
        jobs = [job for job in self.running if job.cache is not None]
        lone_job = next((job for job in jobs if job.must_run_alone), None)
        if lone_job is not None:
            jobs = [lone_job]
        batch = {job: 1 for job in jobs if job.num_pending == 1}
        prefilling = [job for job in jobs if job.num_pending > 1]
        if not prefilling:
            return batch

        base_model = self.model.base_model
        longest = max(prefilling, key=lambda job: len(job.token_ids))
        other_lengths = [len(job.token_ids) for job in self.running if job is not longest]
        wanted = min(self.chunk_size, sum(job.num_pending for job in prefilling))
        tokens_left = base_model.runtime.chunk_size(base_model, 1, wanted, len(longest.token_ids), other_lengths)
        oldest = prefilling[0]
        batch[oldest] = min(oldest.num_pending, math.ceil(tokens_left * OLDEST_PROMPT_SHARE))
        tokens_left -= batch[oldest]
        for job in sorted(prefilling, key=lambda job: job.num_pending):
            planned = batch.get(job, 0)
            extra = min(tokens_left, job.num_pending - planned)
            if extra:
                batch[job] = planned + extra
                tokens_left -= extra
        return batch

    # The forward pass

    def forward(self, batch: Batch) -> Iterator[Tensor]:
        """Run one pass, with the jobs' tokens end to end in a single row.

        Return the float32 logits `[vocab]`, on the CPU, of each job that has no token left to feed, in order.
        """
        inputs = self.token_inputs(batch)
        caches = [job.started_cache for job in batch]
        if len(batch) == 1:
            inputs["cache"] = caches[0]
            inputs["logits_to_keep"] = 1
        else:
            counts = list(batch.values())
            last_positions = torch.tensor(counts).cumsum(0) - 1
            needs_logits = torch.tensor([job.num_pending == count for job, count in batch.items()])
            inputs["cache"] = CacheGroup(caches, counts)
            inputs["logits_to_keep"] = last_positions[needs_logits]
        logits = self.model(**inputs).logits[0]
        return iter(logits.to("cpu", torch.float32))

    def token_inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the model's arguments for the batch's tokens: their ids or, if a job has images, their embeddings."""
        starts = {job: job.started_cache.get_seq_length() for job in batch}
        row: list[int] = []
        for job, count in batch.items():
            row += job.token_ids[starts[job] : starts[job] + count]
        input_ids = torch.tensor([row], device=self.model.device)
        if all(job.images is None for job in batch):
            return {"input_ids": input_ids}

        embeds = []
        cache_tokens = []  # These are the ids as a cache keeps them, where an image's hash stands for its placeholders.
        for job, job_ids in zip(batch, input_ids.split(list(batch.values()), dim=1), strict=True):
            if job.images is None:
                embeds.append(self.model.get_input_embeddings()(job_ids))
                cache_tokens.append(job_ids)
            else:
                embeds.append(job.images.embed(job_ids, starts[job]))
                cache_tokens.append(job.images.tokens(job_ids, starts[job]))
        return {"inputs_embeds": torch.cat(embeds, dim=1), "tokens": torch.cat(cache_tokens, dim=1)}

    # The life of a job

    def start(self, job: Job) -> None:
        """Give a job a cache, which holds the longest prefix of its tokens that the store has."""
        input_ids = torch.tensor([job.token_ids])
        job.cache = KimiK3Cache(self.model.config)
        cache_tokens = input_ids if job.images is None else job.images.tokens(input_ids)
        self.prefixes.resume(job.cache, cache_tokens[0])
        if not job.has_replied:
            job.num_reused_tokens = job.cache.get_seq_length()

    def advance(self, job: Job, logits: Tensor | None) -> None:
        """Store the prefixes that a pass has completed, and sample a token if the pass gave the job logits."""
        cache = job.started_cache
        if cache.marks:
            self.prefixes.keep(cache, is_finished=False)
        if logits is None:
            return

        if not job.has_replied:
            followers = [other for other in self.running if other.leader is job and other.cache is None]
            for follower in followers:
                follower.cache = cache.branch()
                self.isolate_errors(self.advance, follower, logits)

        token = job.sampler.sample(logits, job.token_ids)
        job.must_run_alone = False
        job.has_replied = True
        job.token_ids.append(token.token_id)
        if not job.listener.on_token(token):
            self.finish(job)

    def finish(self, job: Job) -> None:
        """Store the job's cache as a prefix, and free its place. A cancelled job's too, as its client may try again."""
        if job.cache is not None and job.cache.rows:
            self.prefixes.keep(job.cache)
        job.cache = None
        job.images = None
        self.running.remove(job)

    # Failures

    def isolate_errors(self, action: Callable[..., None], job: Job, *args: object) -> None:
        """Call `action(job, *args)`. If it raises, only that job fails."""
        try:
            action(job, *args)
        except Exception as error:
            self.recover([job], error)

    def recover(self, jobs: Sequence[Job], error: Exception) -> None:
        """Drop the caches that a failure has left half updated.

        Several jobs each start again alone, which shows whose fault it was. A job that fails alone gets the error.
        """
        logger.error("A step of %d requests failed", len(jobs), exc_info=error)
        for job in jobs:
            job.cache = None
            job.must_run_alone = True
        if len(jobs) == 1:
            [failed] = jobs
            self.running.remove(failed)
            failed.listener.on_error(ApiError(500, f"The request failed: {type(error).__name__}: {error}"))
