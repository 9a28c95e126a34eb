import random
import zlib

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from ckpt.formats import checksums
from ckpt.formats.source import Source


@given(seed=st.integers(), patience=st.sampled_from([0, 300, 1 << 20]))
def test_pieces_in_any_order_give_the_hash_of_the_span(seed, patience, tmp_path_factory):
    draw, path = random.Random(seed), tmp_path_factory.mktemp("hashed") / "file"
    path.write_bytes(data := draw.randbytes(2000))
    span = range(*sorted(draw.sample(range(2000), 2)))
    running = checksums.Checksum(Source.at(path), span, checksums.new_hash())
    crc = checksums.Crc(Source.at(path), span)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "_EARLY_BYTES", patience)
        for start in draw.choices(range(2000), k=draw.randrange(30)):
            piece = memoryview(data)[start : start + draw.randrange(200)]
            running.offer(start, piece)
            crc.offer(start, piece)
    assert crc.finish() == zlib.crc32(data[span.start : span.stop])
    assert running.finish() == xxhash.xxh3_128_hexdigest(data[span.start : span.stop])
