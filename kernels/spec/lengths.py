"""How long attention must be to go sparse."""

from .settings import Settings

CHUNK_SHARE = 16  # a chunk may be this many times shorter than `min_tokens`
SHORTEST_CHUNK = 128  # one block of queries


def fewest_tokens(settings: Settings, device_type: str, by_row: bool) -> tuple[int, int]:
    """Queries and keys. With a mask that differs `by_row`, the queries may be one chunk of a long prompt."""
    keys = settings.shortest(device_type)
    return min(keys, max(SHORTEST_CHUNK, keys // CHUNK_SHARE)) if by_row else keys, keys
