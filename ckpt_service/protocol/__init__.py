"""What the coordinator and the keepers do, as plain classes. Imports neither torch nor Ray."""

from ckpt_service.protocol.patience import HeardTimeouts, Limit, Patience, is_set_in_time, no_limit
from ckpt_service.protocol.settings import Settings
from ckpt_service.protocol.tasks import Tasks, is_set_within, now
from ckpt_service.protocol.transport import (
    MARGIN_S,
    TOKEN_VARIABLE,
    Cluster,
    DisconnectedError,
    Endpoint,
    Host,
    Method,
    P,
    Peer,
    Retry,
    Service,
    Stop,
    T,
    Transport,
    call_spacing_s,
)
