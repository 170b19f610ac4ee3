"""Scheduling policy queries by their cost: in the event loop, in a thread or in a worker."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from cachetools import FIFOCache
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gyoji.api import query_cost
from gyoji.api.async_workers import InferenceWorkerPool
from gyoji.api.limits import MemoryBudget
from gyoji.api.metrics import ServerMetrics
from gyoji.api.query_cost import CallShape, RowCost
from gyoji.api.settings import ServerSettings
from gyoji.core.errors import SimulationError, UnavailableError
from gyoji.core.layout import Layout
from gyoji.core.policy import Decision, Policy, RawQuery
from gyoji.core.scenario import check_compatibility, resolve_params
from gyoji.policies.inference import ShapedQuery, build_query, run_query
from gyoji.store.catalog import Catalog
from gyoji.workers.pool import Pool

_MAX_LOOP_BODY_BYTES = 64 << 10
_MAX_LOOP_MEMORY_BYTES = 2 << 20
_MAX_LOOP_OPERATIONS = 20_000_000
_ARRAY_BYTES_PER_BODY_BYTE = 8
_MAX_CONCURRENT_LARGEST_QUERIES = 2
_MAX_CACHE_ENTRIES = 32
_CHUNK_BYTES = 256 << 10

type DecisionEncoder = Callable[[Decision], Response]


class _PolicyState:
    """The locks and caches of one policy.

    `max_concurrent_calls` limits the number of its calls that run outside the event loop at once.
    """

    def __init__(self, max_concurrent_calls: int) -> None:
        self.call_semaphore = asyncio.Semaphore(max_concurrent_calls)
        self.estimate_lock = asyncio.Lock()
        """Separate from `call_semaphore`, so that a rejection does not wait for running queries."""
        self.can_run_in_loop = False
        self.layouts: FIFOCache[object, Layout] = FIFOCache(_MAX_CACHE_ENTRIES)
        self.row_costs: FIFOCache[tuple[CallShape, bool], RowCost] = FIFOCache(_MAX_CACHE_ENTRIES)
        """Keyed by the shape of a call, and by whether the outputs were probed."""
        self.last_loop_cost_key: object = None
        """The cost key of the last query that ran in the loop. The next usually has the same."""


class InferenceScheduler:
    """Runs cheap queries in the event loop, others in a thread, and slow policies in a worker.

    Args:
        settings: The limits `max_act_mb` and `act_timeout_s`, and the concurrency `workers`.
        pool: Starts inference workers, and builds the tasks whose layouts queries refer to.
        catalog: Resolves scenario ids.
        metrics: Counts the workers that are lost.
    """

    def __init__(
        self, settings: ServerSettings, pool: Pool, catalog: Catalog, metrics: ServerMetrics
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._catalog = catalog
        self._metrics = metrics
        self._workers = InferenceWorkerPool(pool, settings)
        self._policy_states: dict[int, _PolicyState] = {}
        self._max_query_bytes = settings.max_act_mb << 20
        capacity_bytes = _MAX_CONCURRENT_LARGEST_QUERIES * self._max_query_bytes
        self._memory_budget = MemoryBudget(capacity_bytes, settings.act_timeout_s)

    async def handle_query(
        self,
        policy: Policy,
        read_inputs: Callable[[], RawQuery],
        body_bytes: int,
        encode_decision: DecisionEncoder,
    ) -> Response:
        """Run one query, and return its response. Both callables may be called in a thread.

        Args:
            policy: The policy to query.
            read_inputs: Returns the unvalidated inputs from the request body.
            body_bytes: The size of the request body.
            encode_decision: Converts the policy's decision to a response.

        Raises:
            InvalidInputError: The inputs are not valid for `policy`.
            TooLargeError: The query needs more memory than `max_act_mb`.
            CapacityError: Other queries held the shared memory budget until the timeout.
            UnavailableError: The policy's worker crashed or timed out.
        """
        state = self._get_policy_state(policy)
        if body_bytes <= _MAX_LOOP_BODY_BYTES:
            shaped = build_query(policy, read_inputs())
        else:
            async with self._reserve_memory(_ARRAY_BYTES_PER_BODY_BYTE * body_bytes):
                shaped = await asyncio.to_thread(lambda: build_query(policy, read_inputs()))
        cost_key = query_cost.get_cost_key(shaped)
        if cost_key == state.last_loop_cost_key:
            return encode_decision(run_query(policy, shaped))
        key = query_cost.get_call_shape(shaped), query_cost.needs_probe(policy, shaped)
        try:
            row_cost = state.row_costs[key]
        except KeyError:
            row_cost = state.row_costs[key] = await self._estimate_row_cost(policy, shaped, *key)
        byte_count, operation_count = query_cost.compute_query_cost(shaped, row_cost)
        is_cheap = byte_count <= _MAX_LOOP_MEMORY_BYTES and operation_count <= _MAX_LOOP_OPERATIONS
        if state.can_run_in_loop and is_cheap:
            state.last_loop_cost_key = cost_key
            return encode_decision(run_query(policy, shaped))
        query_cost.check_query_memory(policy, shaped, byte_count, self._max_query_bytes)
        response_context = self._compute_response(policy, shaped, byte_count, encode_decision)
        return _DeferredResponse(response_context, self._settings.act_timeout_s)

    async def resolve_layout(
        self, policy: Policy, scenario_id: str, overrides: Mapping[str, Any]
    ) -> Layout:
        """Return the layout of a scenario, building its task unless the layout is cached.

        Args:
            policy: Its card supplies the scenario parameters that it requires.
            scenario_id: The id of a built-in or uploaded scenario.
            overrides: The scenario parameters from the request.

        Raises:
            NotFoundError: `scenario_id` is unknown.
            InvalidInputError: `overrides` are invalid, or `policy` is incompatible with the task.
        """
        scenario = self._catalog.get_scenario(scenario_id)
        params = resolve_params(policy.card, scenario, overrides)
        # A removed upload's name can be reused, so the key includes each upload's directory.
        directories = [self._catalog.get_scenario(other).files for other in params.referenced_ids]
        key = scenario.id, params.model_dump_json(), scenario.files, *directories
        layouts = self._get_policy_state(policy).layouts
        try:
            return layouts[key]
        except KeyError:
            layout = (await asyncio.to_thread(self._pool.get_task_process, scenario, params)).layout
        await asyncio.to_thread(check_compatibility, policy.card, scenario, params, layout)
        layouts[key] = layout
        return layout

    def _get_policy_state(self, policy: Policy) -> _PolicyState:
        """Return the state of `policy`, which is created on first use and freed with `policy`."""
        key = id(policy)  # A policy need not be hashable.
        if key not in self._policy_states:
            self._policy_states[key] = _PolicyState(self._settings.workers)
            weakref.finalize(policy, self._policy_states.pop, key)
        return self._policy_states[key]

    def _reserve_memory(self, byte_count: float) -> AbstractAsyncContextManager[None]:
        """Return a context manager that reserves `byte_count` bytes of the memory budget.

        A query that is small enough for the event loop reserves nothing, so it never waits.
        """
        reserved_bytes = byte_count if byte_count > _MAX_LOOP_MEMORY_BYTES else 0
        return self._memory_budget.reserve_bytes(reserved_bytes)

    async def _estimate_row_cost(
        self, policy: Policy, shaped: ShapedQuery, shape: CallShape, needs_probe: bool
    ) -> RowCost:
        """Estimate the cost per row of calling `policy` with inputs of `shape`.

        If `needs_probe` is set, the output size is measured on the first row or env of the query
        `shaped`.
        """
        async with self._get_policy_state(policy).estimate_lock:
            row_cost = await self._call_off_loop(query_cost.estimate_row_cost, policy, shape)
            if not needs_probe:
                return row_cost
            byte_count = query_cost.compute_query_cost(shaped, row_cost).byte_count
            query_cost.check_query_memory(policy, shaped, byte_count, self._max_query_bytes)
            async with self._reserve_memory(byte_count):
                probe = query_cost.build_probe(shaped)
                value_count = await self._call_off_loop(query_cost.probe_outputs, policy, probe)
        return row_cost._replace(output_value_count=value_count)

    @contextlib.asynccontextmanager
    async def _compute_response(
        self, policy: Policy, shaped: ShapedQuery, byte_count: float, encode: DecisionEncoder
    ) -> AsyncIterator[Response]:
        """Run the query `shaped` on `policy`, and yield the response that `encode` builds.

        `byte_count` bytes of the memory budget stay reserved until the context exits.
        """
        state = self._get_policy_state(policy)
        run_bounded = partial(query_cost.run_bounded_query, max_bytes=self._max_query_bytes)
        async with contextlib.AsyncExitStack() as exit_stack:
            async with state.call_semaphore:
                await exit_stack.enter_async_context(self._reserve_memory(byte_count))
                decision = await self._call_off_loop(run_bounded, policy, shaped)
                response = await asyncio.to_thread(encode, decision)
            # The first call loads libraries and the model, so it never runs in the event loop.
            state.can_run_in_loop = not policy.card.slow
            yield response

    async def _call_off_loop[A, R](
        self, function: Callable[[Policy, A], R], policy: Policy, argument: A
    ) -> R:
        """Return `function(policy, argument)`, run in a thread, or a worker if `policy` is slow."""
        if not policy.card.slow:
            return await asyncio.to_thread(function, policy, argument)
        try:
            return await self._workers.call_in_worker(function, policy, argument)
        except SimulationError as error:
            self._metrics.worker_restarts.inc()
            raise UnavailableError(
                f"policy {policy.card.ref!r} did not respond ({error}); retry, or send fewer rows"
            ) from None


class _DeferredResponse(Response):
    """Sends the response that `context` yields, and exits `context` once the client has read it.

    The body is sent in chunks, since uvicorn would buffer all of it for a client that does not
    read. A client that has not read it within `timeout_s` is disconnected.
    """

    def __init__(self, context: AbstractAsyncContextManager[Response], timeout_s: float) -> None:
        super().__init__()
        self._context = context
        self._timeout_s = timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._context as response:
            status, headers, body = response.status_code, response.raw_headers, response.body
            await send({"type": "http.response.start", "status": status, "headers": headers})
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeout_s):
                    for offset in range(0, len(body), _CHUNK_BYTES):
                        chunk = body[offset : offset + _CHUNK_BYTES]
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    await send({"type": "http.response.body"})
