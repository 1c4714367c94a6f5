"""Share cooldowns, circuit breaker changes and constraints through Redis. No request ever waits for Redis."""

import asyncio
import secrets
from contextlib import suppress

import msgspec
import structlog
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from proxy.state.store import StateStore
from proxy.state.updates import StateUpdate

# Increment the version when the format or meaning of a message changes, so that other releases ignore it.
_CHANNEL = "recovery-proxy:3"
_SOCKET_TIMEOUT_S = 2
_RECONNECT_DELAY_S = 1
_PING_INTERVAL_S = 5
_MAX_QUEUED_UPDATES = 1000
# A message is the sender's replica id and one update.
_MESSAGE_DECODER = msgspec.json.Decoder(tuple[str, StateUpdate])

log = structlog.get_logger()


class RedisReplicator:
    """Publishes each update on a channel, and stores it under an expiring key for replicas that start later."""

    def __init__(self, state_store: StateStore, url: str) -> None:
        self._state_store = state_store
        self._url = url
        self._replica_id = secrets.token_hex(8)
        self._outbox: asyncio.Queue[StateUpdate] = asyncio.Queue(_MAX_QUEUED_UPDATES)
        self._is_connected: bool | None = None  # None before the first connection attempt ends.
        state_store.publish = self._enqueue_update

    async def run(self) -> None:
        """Replicate until canceled, and reconnect after any error."""
        while True:
            try:
                await self._replicate()
            except Exception as error:  # noqa: BLE001 - the proxy works without Redis, whatever the error
                if self._is_connected is not False:
                    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                    log.warning("redis_unavailable", error=type(cause).__name__)
                self._is_connected = False
            await asyncio.sleep(_RECONNECT_DELAY_S)

    def _enqueue_update(self, update: StateUpdate) -> None:
        if self._is_connected:
            with suppress(asyncio.QueueFull):
                self._outbox.put_nowait(update)

    async def _replicate(self) -> None:
        client = Redis.from_url(
            self._url,
            retry=Retry(NoBackoff(), retries=0),
            socket_timeout=_SOCKET_TIMEOUT_S,
            socket_connect_timeout=_SOCKET_TIMEOUT_S,
        )
        async with client as redis, redis.pubsub() as channel:
            await channel.subscribe(_CHANNEL)
            await self._load_stored_updates(redis)
            # Updates that were queued before the connection was lost are stale.
            self._outbox = asyncio.Queue(_MAX_QUEUED_UPDATES)
            self._is_connected = True
            log.info("redis_joined")
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._receive_updates(channel))
                tasks.create_task(self._send_updates(redis))

    async def _load_stored_updates(self, redis: Redis) -> None:
        async for key in redis.scan_iter(f"{_CHANNEL}:*", count=1000):
            message = await redis.get(key)
            ttl_ms = await redis.pttl(key)
            if isinstance(message, bytes) and ttl_ms > 0:
                self._apply_message(message, ttl_ms / 1000)

    async def _receive_updates(self, channel: PubSub) -> None:
        while True:
            message = await channel.get_message(ignore_subscribe_messages=True, timeout=_PING_INTERVAL_S)
            if message:
                self._apply_message(message["data"])

    async def _send_updates(self, redis: Redis) -> None:
        while True:
            try:
                update = await asyncio.wait_for(self._outbox.get(), _PING_INTERVAL_S)
            except TimeoutError:
                await redis.ping()
                continue
            message = msgspec.json.encode((self._replica_id, update))
            await redis.publish(_CHANNEL, message)
            redis_key = f"{_CHANNEL}:{update.state_key}:{update.change.cache_key}"
            await redis.set(redis_key, message, px=max(int(update.ttl_s * 1000), 1))

    def _apply_message(self, message: bytes, remaining_ttl_s: float | None = None) -> None:
        try:
            sender_id, update = _MESSAGE_DECODER.decode(message)
        except msgspec.DecodeError:
            return  # A replica of a later release has sent a kind of update that this release lacks.
        if sender_id == self._replica_id:
            return
        if remaining_ttl_s:
            update.ttl_s = remaining_ttl_s
        self._state_store.apply_update(update)
