"""Connects the replicas that share a store, for the workspaces and calls that only one holds.

Each instance makes a key when it starts, and advertises its address and certificate in the store.
A sender pins the receiver's certificate, and proves itself by signing the receiver's id. So
replicas need no shared secret, and reading the store is not enough to pose as one.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, cast

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.message import Message

from toolcell.channels import connect_async
from toolcell.endpoint import MAX_MESSAGE_BYTES
from toolcell.errors import RpcError, translate
from toolcell.v1 import call_pb2, peer_pb2, peer_pb2_grpc, record_pb2, runtime_pb2, runtime_pb2_grpc
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.certificates import self_signed
from toolcell_runtime.core.errors import ErrorCode, RequestError, SetupError
from toolcell_runtime.core.tasks import TaskSet
from toolcell_runtime.store import Store

SENDER = "toolcell-peer"
PROOF = "toolcell-peer-proof-bin"
CALLER = "toolcell-peer-caller-bin"

_NAME = "toolcell-peer"
_ECDSA = ec.ECDSA(hashes.SHA256())
_PEM = serialization.Encoding.PEM


class Peer:
    """A client for one other replica. Its errors come back as RequestError."""

    def __init__(self, address: str, certificate: bytes, sender: str, proof: bytes) -> None:
        self._address = address
        self.key = x509.load_pem_x509_certificate(certificate).public_key()
        self._identity = (SENDER, sender), (PROOF, proof)
        options = [
            ("grpc.ssl_target_name_override", _NAME),
            ("grpc.enable_http_proxy", 0),
            ("grpc.keepalive_time_ms", 10_000),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ]
        tls = grpc.ssl_channel_credentials(certificate)
        self.channel = grpc.aio.secure_channel(address, tls, options)
        self._runtime: Any = runtime_pb2_grpc.ToolRuntimeStub(self.channel)
        self._peer: Any = peer_pb2_grpc.PeerStub(self.channel)

    async def forward(
        self, method: str, request: Message, caller: Caller, timeout: float | None = None
    ) -> Any:
        """Makes an RPC of ToolRuntime as `caller`, and returns its reply."""
        async with self._connected():
            rpc = getattr(self._runtime, method)
            return await rpc(request, metadata=self._acting_as(caller), timeout=timeout)

    async def execute_stream(
        self,
        request: runtime_pb2.ExecuteRequest,
        rest: AsyncIterator[runtime_pb2.ExecuteStreamRequest],
        caller: Caller,
    ) -> AsyncGenerator[runtime_pb2.ExecuteStreamResponse]:
        refused: RequestError | None = None

        async def parts() -> AsyncIterator[runtime_pb2.ExecuteStreamRequest]:
            nonlocal refused
            yield runtime_pb2.ExecuteStreamRequest(request=request)
            try:
                async for part in rest:
                    yield part
                    if part.start:
                        return
            except RequestError as error:
                refused = error  # Raised here, gRPC would make it a bare cancellation.

        try:
            async with self._connected():
                call = self._runtime.ExecuteStream(parts(), metadata=self._acting_as(caller))
                try:
                    async for reply in call:
                        yield reply
                finally:
                    call.cancel()
        except RequestError as error:
            raise refused or error from None

    async def resume(self, call_id: str, approval: record_pb2.Approval) -> call_pb2.Call:
        request = peer_pb2.ResumeCallRequest(call_id=call_id, approval=approval)
        async with self._connected():
            reply = await self._peer.ResumeCall(request, metadata=self._identity)
        return cast(call_pb2.Call, reply.call)

    async def cancel(self, call_id: str, reason: str) -> None:
        request = peer_pb2.EndCallRequest(call_id=call_id, reason=reason)
        async with self._connected():
            await self._peer.EndCall(request, metadata=self._identity, timeout=30)

    def _acting_as(self, caller: Caller) -> tuple[tuple[str, str | bytes], ...]:
        who = caller.as_intent().SerializeToString()
        return *self._identity, (CALLER, who), *caller.origin.trace.items()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        """Connects before the block sends anything, and raises RequestError for a failed RPC."""
        try:
            await connect_async(self.channel, self._address)
            yield
        except (grpc.RpcError, RpcError) as failed:
            error = failed if isinstance(failed, RpcError) else translate(failed, self._address)
            message = str(error)
            if error.reason == "UNREACHABLE":
                message = (
                    f"The replica that holds this, at {self._address}, does not answer. "
                    "Replicas on different hosts each need TOOLCELL_PEER_ADDRESS."
                )
            reason = error.reason or "PEER_FAILED"
            raise RequestError(
                ErrorCode[error.code.name],
                reason,
                message,
                retry_after=error.retry_after,
                **error.metadata,
            ) from None


class Peers:
    """This replica's key, and a client for each other replica that it has needed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._known: dict[str, Peer] = {}
        self._closing = TaskSet()

    async def listen(self, server: grpc.aio.Server, address: str) -> None:
        certificate = self_signed(self._key, _NAME)
        key = self._key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        try:
            server.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)]))
        except RuntimeError:
            raise SetupError(f"Cannot listen for other replicas on {address}.") from None
        advertised = {"address": address, "certificate": certificate.decode()}
        await self._store.advertise(json.dumps(advertised))

    async def find(self, instance_id: str) -> Peer | None:
        """Another live instance. None for this one, and for one that is gone."""
        if instance_id in ("", self._store.instance_id):
            return None
        live = await self._store.live_instances()
        for dead in self._known.keys() - live.keys():
            self._closing.start(self._known.pop(dead).channel.close())
        if instance_id not in self._known and live.get(instance_id):
            advertised = json.loads(live[instance_id])
            proof = self._key.sign(instance_id.encode(), _ECDSA)
            self._known[instance_id] = Peer(
                advertised["address"],
                advertised["certificate"].encode(),
                self._store.instance_id,
                proof,
            )
        return self._known.get(instance_id)

    async def others(self) -> list[Peer]:
        return [
            peer for each in await self._store.live_instances() if (peer := await self.find(each))
        ]

    async def verify(self, metadata: Mapping[str, Any]) -> bool:
        """Whether a live instance sent this."""
        sender = await self.find(metadata.get(SENDER, "")[:128])
        if not sender or not isinstance(sender.key, ec.EllipticCurvePublicKey):
            return False
        try:
            sender.key.verify(metadata.get(PROOF, b""), self._store.instance_id.encode(), _ECDSA)
        except InvalidSignature:
            return False
        return True

    async def close(self) -> None:
        await asyncio.gather(*(peer.channel.close() for peer in self._known.values()))
