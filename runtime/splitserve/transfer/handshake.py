"""Both ends prove the cluster secret over each other's fresh nonce, so it is never sent and no proof works twice."""

import hmac
import secrets

from splitserve.protocol.secret import ClusterSecret
from splitserve.transfer.channel import Channel
from splitserve.transfer.frames import HANDOFF_VERSION, NONCE_BYTES, Challenge, HandoffError, Proof, Response

# Two purposes, so that one end's proof cannot be played back as the other's.
SENDER_PURPOSE = "handoff/sender"
RECEIVER_PURPOSE = "handoff/receiver"


async def authenticate_receiver(channel: Channel, secret: ClusterSecret) -> None:
    """The listening end. It proves nothing to a caller that has not proved itself."""
    nonce = secrets.token_bytes(NONCE_BYTES)
    await channel.send(Challenge(HANDOFF_VERSION, nonce))
    response = await channel.receive(Response)
    if response.version != HANDOFF_VERSION:
        raise await channel.refuse(_describe_versions(HANDOFF_VERSION, response.version))
    if not hmac.compare_digest(response.proof, secret.derive(RECEIVER_PURPOSE, nonce + response.nonce)):
        raise await channel.refuse("the cluster secrets differ")
    await channel.send(Proof(secret.derive(SENDER_PURPOSE, nonce + response.nonce)))


async def authenticate_sender(channel: Channel, secret: ClusterSecret) -> None:
    """The connecting end."""
    challenge = await channel.receive(Challenge)
    if challenge.version != HANDOFF_VERSION:
        raise HandoffError(_describe_versions(challenge.version, HANDOFF_VERSION))
    nonce = secrets.token_bytes(NONCE_BYTES)
    await channel.send(Response(HANDOFF_VERSION, nonce, secret.derive(RECEIVER_PURPOSE, challenge.nonce + nonce)))
    answer = await channel.receive(Proof)
    if not hmac.compare_digest(answer.proof, secret.derive(SENDER_PURPOSE, challenge.nonce + nonce)):
        raise HandoffError("the peer did not prove the cluster secret")


def _describe_versions(sender_version: int, receiver_version: int) -> str:
    return f"the sender speaks handoff version {sender_version}, and the receiver {receiver_version}"
