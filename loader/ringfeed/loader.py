"""`Loader`: how records are fed, and which epoch comes next."""

import math
import operator
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from . import showing
from .arguments import (
    Settings,
    aspect_edges,
    builder_for,
    check_columns,
    checked_budget,
    checked_context,
    draws_randomly,
    for_shuffle,
    place_of,
    plan_for,
    refuse_unknown,
    without_valid_column,
)
from .engine.peers import NeedsCount
from .epochs import Batches, EndlessEpochs, Epochs, places_of, rows_of
from .errors import escape_controls, printable_errors, require_int
from .feeder import Feeder
from .frameworks.dataloader import OUTSIDE, SharedEpoch, check_copy
from .frameworks.detect import Host, detect, unpacked
from .frameworks.lightning import Follower, Trace, is_resized
from .frameworks.trainer import BatchRows, LoaderTraits
from .job import Job
from .order.rules import OrderSettings
from .order.state import Progress, RankProgress, encode
from .records.mixing import sources_and_rules
from .records.pack import has_packed_rows
from .records.plan import Plan
from .records.records import Records
from .records.weights import drawn
from .report.stats import Stats
from .resume import read_states, saved_run, with_seed
from .runtime.ranks import RankInfo, find_rank, process_group
from .seeds import Seed, torch_seed


class Loader(IterableDataset[Any]):
    """Batches of some records, as `pyarrow.RecordBatch`es or dicts of tensors, or of a Dataset.

    >>> from ringfeed import read
    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\nor\\n")
    >>> [batch["text"].to_pylist() for batch in Loader(read(tmp_path), batch_size=2)]
    [['to', 'be'], ['or']]

    Args:
        records: From `read`, or a map-style Dataset.
        batch_size: Rows per batch, but for an epoch's last. With `max_tokens`, only a cap.
        shuffle: Unshuffled means file order. "global" permutes all rows, given random access.
            "window" reads large files from their start, however poorly that mixes.
        seed: It decides the order and all randomness in users' functions, with the epoch.
            None follows `torch.manual_seed`, on rank 0 of a process group, or a loaded state.
        shuffle_buffer_bytes: The size of a window, within which rows are shuffled uniformly.
        drop_last: Leave out a short last batch.
        num_workers: None fits the cores that this rank may use, and 0 works in-process.
            None is 0 for a few samples that are already in memory, such as a short list's.
        transform: Runs in a worker on each batch, and returns a RecordBatch, or anything picklable.
            If it has a parameter `rng`, it gets a NumPy generator.
        tensors: True for every column, a list of tensor ids, or a dict of name to tensor id,
            `Stack`, `Pad`, `Hash`, `Image`, `Audio` or `Video`.
        device: Deliver the tensors there.
        rank, world_size: Default from `torch.distributed`, else its environment variables.
        group: The process group or one-dimensional `DeviceMesh` whose ranks share out the data.
        uneven: Give ranks equal steps by repeating rows ("pad") or leaving some out ("drop"),
            or "allow" them to differ. None pads if shuffled, or with `valid_column` or `drop_last`.
            Otherwise a rank that is short of rows makes smaller batches.
        steps_per_epoch: Make an endless stream, cut into epochs of this many batches.
        in_order: False delivers whatever is ready, so runs differ and can't be resumed.
        timeout: Seconds after which a stalled worker is an error.
        max_restarts: How often one task may be redone after its worker died.
        collate_fn: As DataLoader's. It gets a list of a Dataset's samples, or of rows as dicts.
        bucket_by: A column of lists or numbers. A batch then holds rows of similar length.
        max_tokens: With `bucket_by`, the most that a batch's rows times its longest may be.
            It may be a float, as for a column of seconds.
        valid_column: The name of an added column or tensor, false for rows that are repeats.
        weights: A number for each row, or a column's name. Rows are then drawn with replacement.
        balance: A column's name. Each of its values is then drawn equally often.
        multiprocessing_context: As DataLoader's. It chooses how a Dataset's workers start.
    """

    _ringfeed_may_pad = False  # `TrainerMixin` sets it while it evaluates, and leaves repeats out

    @printable_errors()
    def __init__(
        self,
        records: Records | Dataset[Any] | Sequence[Any],
        batch_size: int,
        *,
        shuffle: bool | Literal["window", "global"] = False,
        seed: int | None = None,
        shuffle_buffer_bytes: int = 256 << 20,
        drop_last: bool = False,
        num_workers: int | None = None,
        transform: Callable[..., Any] | None = None,
        tensors: Any = None,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        uneven: Literal["pad", "drop", "allow"] | None = None,
        steps_per_epoch: int | None = None,
        in_order: bool = True,
        timeout: float | None = None,
        max_restarts: int = 3,
        collate_fn: Callable[[Any], Any] | None = None,
        bucket_by: str | None = None,
        max_tokens: float | None = None,
        valid_column: str | None = None,
        weights: Any = None,
        balance: str | None = None,
        multiprocessing_context: Any = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown(unknown)
        plan, is_global = for_shuffle(plan_for(records), shuffle)
        if weights is not None or balance is not None:
            shuffle = "global"
            plan, is_global = for_shuffle(drawn(plan, weights, balance), shuffle)
        if uneven not in ("pad", "drop", "allow", None):
            raise ValueError(f"uneven must be 'pad', 'drop', 'allow' or None, not {uneven!r}.")
        self._takes_saved_uneven = uneven is None
        if uneven is None and (shuffle or valid_column or drop_last or steps_per_epoch):
            uneven = "pad"
        is_fixed = seed is not None or rank is not None
        rank, world_size, members = place_of(rank, world_size, group)
        if steps_per_epoch is not None:
            steps_per_epoch = require_int("steps_per_epoch", steps_per_epoch, 1)
        elif plan.mix:
            raise ValueError("A mix is endless, so it needs steps_per_epoch=.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be above 0, or None, not {timeout!r}.")
        check_columns(records, plan, bucket_by=bucket_by, valid_column=valid_column)
        tensors, valid_keys = without_valid_column(tensors, valid_column)
        device = None if device is None else torch.device(device)
        settings = Settings(
            drop_last=bool(drop_last),
            num_workers=None if num_workers is None else require_int("num_workers", num_workers, 0),
            device=device,
            rank=rank,
            world_size=world_size,
            members=members,
            uneven=uneven,
            steps_per_epoch=steps_per_epoch,
            in_order=bool(in_order),
            timeout=timeout,
            max_restarts=require_int("max_restarts", max_restarts, 0),
            valid_keys=valid_keys,
            forks_each_epoch=not isinstance(records, Records),
            context=checked_context(records, multiprocessing_context),
        )
        self._takes_saved_seed = seed is None
        self._is_new = True  # no pass has begun and no state was loaded, so the rules may change
        if seed is None:
            seed = 0 if is_fixed else torch_seed(is_dataset=not isinstance(records, Records))
        order = OrderSettings(
            batch_size=require_int("batch_size", batch_size, 1),
            shuffle=bool(shuffle),
            seed=operator.index(seed),
            buffer_bytes=require_int("shuffle_buffer_bytes", shuffle_buffer_bytes, 1),
            weights=plan.weights,
            endless=steps_per_epoch is not None,
            bucket_by=bucket_by,
            max_tokens=checked_budget(max_tokens, bucket_by),
            aspect_edges=aspect_edges(tensors, bucket_by, max_tokens, drop_last),
            is_global=is_global,
        )
        builder = partial(
            builder_for,
            records,
            transform=transform,
            collate_fn=collate_fn,
            tensors=tensors,
            device=device,
        )
        self._plan, self._job_for = plan, partial(_job_for, builder, order, shuffle, device)
        job = self._job_for(plan)
        if num_workers is None and multiprocessing_context is None and job.builder.is_light():
            settings = replace(settings, num_workers=0)
        self._specs = dict(tensors) if isinstance(tensors, Mapping) else {}
        self._dataset = None if isinstance(records, Records) else records
        self._epochs = Epochs() if steps_per_epoch is None else EndlessEpochs(steps_per_epoch)
        self._position = self._epochs.new_tracker()
        self._shared = SharedEpoch()
        self._seed = Seed(job, members, is_fixed=is_fixed, matters=draws_randomly(job, tensors))
        self._follower = Follower(endless=order.endless)
        self._adopt(Feeder(plan, job, settings))

    def _adopt(self, feeder: Feeder) -> None:
        """Take over a feeder, with no pass running."""
        self._feeder, self._epochs = feeder, copy(self._epochs)
        weakref.finalize(self, feeder.close)

    @property
    def dataset(self) -> Any:
        """The Dataset that the loader was given, as `DataLoader.dataset` is."""
        if self._dataset is None:
            raise AttributeError("This loader reads Records, and has no dataset.")
        return self._dataset

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(copy(self._feeder))

    def __iter__(self) -> Iterator[Any]:
        """Iterate over one epoch. Nothing happens until the first `next()`."""
        # A DataLoader's worker that is stopped early may never call `next()`, and ranks must count
        # their passes alike.
        return self._iterate(None if get_worker_info() is None else self._shared.begin_copy_pass())

    def _iterate(self, copy_epoch: int | None) -> Iterator[Any]:
        if self._feeder.is_inherited:  # a fork must not touch its parent's workers
            self._adopt(copy(self._feeder))
        epochs, counters = self._epochs, self._feeder.counters
        clock, resumed = time.perf_counter, time.perf_counter()
        batches, is_first = None, True
        try:
            batches, steps, trace = self._begin(copy_epoch)
            tracker, this_pass = self._position, epochs.latest
            while steps > 0 and (delivery := batches.next()):
                batch, origins, start, stop = delivery
                del delivery
                if this_pass == epochs.latest:
                    tracker.delivered = origins, stop
                if trace is not None:
                    trace.recent.append((origins, stop))
                now = clock()
                counters.batches += 1
                counters.rows += stop - start
                counters.waited += now - resumed
                counters.seconds += now - resumed
                if is_first:
                    counters.add_first_wait(now - resumed)
                    is_first = False
                steps -= 1
                yield batch
                del batch
                resumed = clock()
                counters.seconds += resumed - now
                if this_pass != epochs.latest:
                    epochs.overtaken()
            if this_pass == epochs.latest:
                tracker.end_pass()
            if trace is not None:
                trace.ended = True
        except GeneratorExit:
            raise
        except BaseException as error:  # Ctrl-C too: it may have come between any two statements
            escape_controls(error)
            if batches is None or epochs.is_running(batches):
                self.close()
            raise
        finally:
            if batches is not None:
                epochs.end(batches)

    def _begin(self, copy_epoch: int | None) -> tuple[Batches, float, Trace | None]:
        """Begin a pass, and return its batches, how many it may give, and Lightning's trace."""
        self._check_dataset()
        host, rank = detect(self), self._rank()
        host.refuse_second_sharding(rank.world_size)
        if copy_epoch is not None and (info := get_worker_info()) is not None:
            self._settle_seed(rank)
            rank = rank._replace(copy=info.id, copies=info.num_workers)
            job, settings, has_state = (
                self._feeder.job,
                self._feeder.settings,
                self._position.is_mid_epoch,
            )
            check_copy(job, settings, rank, self._shared, has_state=has_state)
            return self._feeder.begin_alone(rank, copy_epoch), math.inf, None
        self._follow(host)
        self._settle_seed(rank, begins_pass=True)
        self._settle(rank)
        is_new, self._is_new = self._is_new, False
        if self._feeder.needs_new_workers():
            self._epochs.drop_stream()
            self._feeder.retire_workers()

        def begin(*start: Any) -> tuple[Batches, Progress]:
            with suppress(NeedsCount):
                return self._feeder.begin(*start, may_pad=False)
            if is_new:
                job = self._feeder.with_steady_shares(rank, must_count=True)
                self._take_rules(job, self._feeder.settings)
            return self._feeder.begin(*start, may_pad=self._ringfeed_may_pad)

        batches, steps = self._epochs.begin(begin, self._position, rank)
        return batches, steps, self._follower.trace(host.fit_loop, self._position)

    def _check_dataset(self) -> None:
        if hasattr(self, "dataset") and len(self.dataset) != (length := self._feeder.plan.total):
            raise RuntimeError(
                f"The Dataset had {length:,} samples when this loader was made, and has "
                f"{len(self.dataset):,} now. Make a new Loader."
            )

    def _follow(self, host: Host) -> None:
        """If a fit loop is calling, move to where it would have this pass begin."""
        start = self._follower.start(host.fit_loop, self)
        if start.epoch is not None:
            self._go_by(start.state)
            self.set_epoch(start.epoch)
        elif start.state is not None:
            self.load_state_dict(start.state)
        elif start.position is not None:
            self._position = start.position
            self._epochs.moved()

    def _go_by(self, state: Any) -> None:
        """Take a state's seed and rules, if there is one, but not its position."""
        if state:
            with suppress(ValueError):  # between epochs, the data and settings may change
                self._take_saved(*self._read_states(state)[1:])

    def _settle(self, rank: RankInfo) -> None:
        """Settle the seed and the shares, which depend on what happened since `__init__`."""
        self._settle_seed(rank)
        if self._plan.total is not None:
            self._feeder.plan.count()  # a state may have brought another plan than the counted one
        if self._is_new:
            self._take_rules(self._feeder.with_steady_shares(rank), self._feeder.settings)

    def _settle_seed(self, rank: RankInfo, *, begins_pass: bool = False) -> None:
        seed = self._seed.settle(rank, begins_pass=begins_pass)
        self._take_rules(with_seed(self._feeder.job, seed), self._feeder.settings)

    def _rank(self) -> RankInfo:
        return find_rank(self._feeder.settings.rank, self._feeder.settings.world_size)

    def __len__(self) -> int:
        """The batches in this rank's current epoch."""
        host = detect(self)
        if state := self._follower.saved_state(host.fit_loop, self):
            self._go_by(state)  # Lightning asks for the length before it loads the state
            self._follower.is_resized = is_resized(state, self._rank())
        feeder = self._feeder
        if feeder.settings.steps_per_epoch is not None:
            return feeder.settings.steps_per_epoch
        if not feeder.job.batcher.counts_rows:
            raise TypeError(
                "With max_tokens or a list of image sizes, the number of batches is known only "
                "once they are made. For a length, pass steps_per_epoch=."
            )
        if self._plan.total is None:
            raise TypeError(
                "This loader doesn't know its length. Call records.count() first, or pass "
                "steps_per_epoch=."
            )
        self._settle(rank := self._rank())
        has_one_length = self._feeder.has_one_length(rank) and not self._follower.is_resized
        if host.keeps_first_length and not has_one_length:
            raise TypeError("This loader's length differs by epoch. Pass steps_per_epoch=.")
        return self._feeder.steps(rank, self._position.progress.epoch)

    def _ringfeed_traits(self) -> LoaderTraits:
        """`TrainerMixin` knows a loader by this method."""
        self._settle(rank := self._rank())
        settings = self._feeder.settings
        return LoaderTraits(
            has_one_length=bool(settings.steps_per_epoch) or self._feeder.has_one_length(rank),
            has_equal_steps=rank.world_size == 1 or settings.uneven != "allow",
            can_resume=self._why_no_resume() is None,
            rank=rank.rank,
            members=settings.members,
        )

    @property
    def _ringfeed_has_packed_rows(self) -> bool:
        """For `TrainerMixin`."""
        return has_packed_rows(self._feeder.plan.schema, self._feeder.plan.sources[0].steps)

    def _ringfeed_last_rows(self) -> BatchRows:
        """For `TrainerMixin`: what is known of the rows of the batch that was just delivered."""
        assert self._position.delivered is not None
        origins, stop = self._position.delivered
        start = origins.cuts.starts[origins.cuts.batches_before(stop) - 1]
        return BatchRows(*rows_of(origins, start, stop), places_of(origins, start, stop))

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch. A loaded state's own epoch keeps that state's position."""
        if (host := detect(self)).names_epochs_on_all_ranks:
            host.refuse_second_sharding(self._rank().world_size)
        self._follower.is_named |= host.fit_loop is None
        self._shared.set_epoch(epoch := require_int("epoch", epoch, 0))
        self._position.set_epoch(epoch)
        self._epochs.renamed(self._position)

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the last delivered batch, as plain data for JSON."""
        host, rank = detect(self), self._rank()
        if host.fit_loop is not None and self._why_no_resume():
            return {}  # the weights must be saved all the same
        self._check_resumable()
        self._settle(rank)
        feeder = self._feeder
        tracker = self._follower.trained(host.fit_loop) or self._position
        progress, inherited = tracker.resolve(rank)
        if inherited is not None:
            progress = feeder.inherit(rank, progress, inherited)
        state = encode(
            RankProgress(rank.rank, rank.world_size, progress), feeder.facts, feeder.job.rules
        )
        saved: dict[str, Any] = host.checkpointed(state, feeder.settings.members)
        return saved

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, strict: bool = True
    ) -> None:
        """Go on from this rank's state or, on any number of ranks, from the list of all states.

        `strict=False` allows other weights, sources, `batch_size` and `steps_per_epoch`. Each
        source that remains goes on from its place.
        """
        if state == {} and detect(self).fit_loop is not None:
            return  # `Follower` has found that the fit can do without a position
        self._check_resumable()
        states, job, settings, plan = self._read_states(unpacked(state), strict=strict)
        tracker = self._epochs.new_tracker()
        tracker.load(states)
        if self._feeder.settings.rank is not None or process_group():
            tracker.resolve(self._rank())  # the rank is settled, so a wrong state fails now
        self._take_saved(job, settings, plan)
        self._position = tracker
        self._shared.set_epoch(tracker.progress.epoch)
        self._follower.loaded()
        self._epochs.moved()

    def _read_states(
        self, state: Any, *, strict: bool = True
    ) -> tuple[list[RankProgress], Job, Settings, Plan]:
        """Read a state with the defaults that it was saved with."""
        seed, uneven, is_former = saved_run(state)
        plan, settings = self._plan.former if is_former else self._plan, self._feeder.settings
        job = self._feeder.job if plan is self._feeder.plan else self._job_for(plan)
        if self._takes_saved_seed:
            job = with_seed(job, seed)
        if self._takes_saved_uneven and uneven != settings.uneven and uneven in ("pad", None):
            settings = replace(settings, uneven=uneven)
        return *read_states(state, plan, job, settings, strict=strict), settings, plan

    def _take_saved(self, job: Job, settings: Settings, plan: Plan) -> None:
        self._take_rules(job, settings, plan)
        self._seed.loaded(job.rules.settings.seed)
        self._is_new = False

    def _take_rules(self, job: Job, settings: Settings, plan: Plan | None = None) -> None:
        """Go on by another seed or a state's rules. Workers know only those they started with."""
        old = self._feeder
        if job is not old.job or settings is not old.settings:
            self.close()
            self._feeder = Feeder(plan or old.plan, job, settings, old.counters)
            weakref.finalize(self, self._feeder.close)

    def _check_resumable(self) -> None:
        if reason := self._why_no_resume():
            raise RuntimeError(reason)

    def _why_no_resume(self) -> str | None:
        if not self._feeder.job.is_replayable:
            return "A pipe can't be read again, so its loader can't resume."
        if not self._feeder.settings.in_order:
            return "With in_order=False, batches have no fixed order to resume."
        if get_worker_info() is not None or self._shared.used_by_copies:
            return f"state_dict can't work with DataLoader's workers. {OUTSIDE}"
        return None

    def stats(self) -> Stats:
        """What this loader has done so far. Print it to see what limits it."""
        return self._feeder.stats()

    def show(self) -> None:
        """Display the current epoch's first batch as the model gets it. The position stays.

        A notebook shows pictures and players. Anywhere else, shapes and values are printed.
        """
        if not self._feeder.job.is_replayable:
            raise TypeError("show would use up the pipe's rows. Iterate over the loader.")
        self._check_dataset()
        self._settle_seed(rank := self._rank())
        epoch = 0 if self._feeder.settings.steps_per_epoch else self._position.progress.epoch
        with printable_errors():
            showing.show(self._feeder.first_batch(rank, epoch), repr(self), self._specs)

    def __repr__(self) -> str:
        rank = None
        with suppress(RuntimeError, ValueError):  # the launcher's variables may be incomplete
            rank = self._rank()
        return showing.summary(self._feeder, self._dataset, rank)

    def close(self) -> None:
        """Stop the workers. Delivered batches stay valid, and another pass starts new workers."""
        self._feeder.close()
        self._epochs.drop_stream()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _job_for(builder: Any, order: OrderSettings, shuffle: Any, device: Any, plan: Plan) -> Job:
    made = builder(plan)  # first, as it checks arguments and indexing may take long
    sources, rules = sources_and_rules(plan.ready, order, may_index=shuffle != "window")
    pins = device is not None and device.type == "cuda"
    return Job(sources=sources, rules=rules, builder=made, pins_batches=pins).narrowed()
