"""The state of one server, which all routes share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from gyoji.api.inference import InferenceScheduler
from gyoji.api.metrics import ServerMetrics
from gyoji.api.registry import SessionRegistry
from gyoji.api.settings import ServerSettings
from gyoji.core import plugins
from gyoji.core.errors import StorageError
from gyoji.store.catalog import Catalog
from gyoji.workers.pool import Pool

_EXTRA_THREAD_COUNT = 64
_MAX_CONCURRENT_UPLOADS = 4


class Service:
    """The catalog, worker pool, sessions and metrics of a server that runs with `settings`."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.catalog = Catalog(settings)
        self.pool = Pool(settings)
        self.metrics = ServerMetrics()
        self.sessions = SessionRegistry(settings, self.pool, self.catalog, self.metrics)
        self.inference = InferenceScheduler(settings, self.pool, self.catalog, self.metrics)
        self.upload_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_UPLOADS)
        self.is_shutting_down = False
        # Threads only block on workers. With one for each env, no session queues behind another.
        self._executor = ThreadPoolExecutor(settings.max_envs + _EXTRA_THREAD_COUNT)
        # The first worker starts while this process is still importing the web framework.
        self._first_worker = self._executor.submit(self.pool.spawn_worker)

    @contextlib.asynccontextmanager
    async def run_lifespan(self) -> AsyncIterator[None]:
        """Prepare the service for requests on entry, and terminate all its workers on exit."""
        asyncio.get_running_loop().set_default_executor(self._executor)
        plugins.load_all_scenarios()
        with (
            contextlib.suppress(StorageError),
            self.catalog.data_directory.create_staging_directory(),
        ):
            pass  # Removes the files of killed writers. A full disk must not prevent start-up.
        (await asyncio.wrap_future(self._first_worker)).close()
        maintenance_task = asyncio.create_task(self.sessions.run_maintenance())
        try:
            yield
        finally:
            maintenance_task.cancel()
            self.begin_shutdown()
            self.pool.close()

    def begin_shutdown(self) -> None:
        """Close all sessions and end event streams, so that no long call delays the shutdown."""
        self.is_shutting_down = True
        self.sessions.close()
