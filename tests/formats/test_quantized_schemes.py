"""The decoders of packed weights, against the values that the encoders meant."""

import random

import numpy as np
import pytest
import torch

import ckpt
from ckpt.formats import dtypes, quantized, values
from ckpt.formats.quantized import decoding
from ckpt_trainer.strategies import tensors
from fixtures import quantizers

EVERY = quantizers.LINEAR | {"gpt-oss": quantizers.mxfp4()}


def encoded(scheme, dtype=torch.float16):
    torch.manual_seed(0)
    stem, shape = ("m.up_proj", (3, 96, 40)) if scheme == "gpt-oss" else ("m.", (160, 96))
    parts, meant = EVERY[scheme].encode((0.1 * torch.randn(shape)).to(dtype))
    stored = {stem + name: tensor.contiguous() for name, tensor in parts.items()}
    return stored | {"norm": torch.ones(4, dtype=dtype)}, meant.to(dtype)


def decoded(stored, settings):
    lazy = {name: tensors.lazy(tensor) for name, tensor in stored.items()}
    assert quantized.unreadable_layout("q", settings, lazy) is None
    dense = quantized.dequantize("q", lazy, settings)
    return {name: tensor for name, tensor in dense.tensors.items() if name != "norm"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", EVERY)
def test_any_stretch_has_the_values_that_were_meant(scheme, dtype, monkeypatch):
    monkeypatch.setattr(decoding, "TILE_ELEMENTS", 700)
    monkeypatch.setattr(decoding, "BAND_BYTES", 2000)
    stored, meant = encoded(scheme, dtype)
    (dense,) = decoded(stored, EVERY[scheme].settings).values()

    torch.testing.assert_close(tensors.load(dense), meant, atol=0, rtol=0)
    draw = random.Random(0)
    for start in draw.sample(range(dense.elements), 10):
        length = draw.randint(0, min(5000, dense.elements - start))
        got = torch.from_numpy(values.floats(dense, start, length))
        assert got.equal(meant.flatten()[start : start + length].float())


def test_gptq_layers_with_bits_of_their_own_and_old_files_without_g_idx():
    stored, meant = encoded("gptq-8")
    settings = EVERY["gptq-4"].settings | {"dynamic": {"+:m": {"bits": 8}}}
    assert tensors.load(decoded(stored, settings)["m.weight"]).equal(meant)
    del stored["m.g_idx"]
    assert tensors.load(decoded(stored, EVERY["gptq-8"].settings)["m.weight"]).equal(meant)
    with pytest.raises(ckpt.CkptError, match="g_idx"):
        decoded(stored, EVERY["gptq-8"].settings | {"desc_act": True})


def test_mixed_precision_takes_the_group_that_fits():
    schemes = ("int4", "int8-packed", "fp8-block", "nvfp4")
    groups = {each: EVERY[each].settings["config_groups"]["group_0"] for each in schemes}
    settings = EVERY["int4"].settings | {"format": "mixed-precision", "config_groups": groups}
    for scheme in schemes:
        stored, meant = encoded(scheme)
        assert tensors.load(decoded(stored, settings)["m.weight"]).equal(meant)

    other = groups["fp8-block"]["weights"] | {"block_structure": [24, 32]}  # as many blocks
    settings["config_groups"] = groups | {"other": {"weights": other}}
    with pytest.raises(ckpt.CkptError, match="fits 2 of"):
        decoded(encoded("fp8-block")[0], settings)


ALTERATIONS = {
    "cut": lambda tensor: tensor[:-1],
    "narrow": lambda tensor: tensor[..., :-1],
    "deep": lambda tensor: tensor[..., None].expand(*tensor.shape, 2),
    "empty": lambda tensor: tensor[:0],
    "retyped": lambda tensor: tensor.float().to(torch.int16),
}


@pytest.mark.parametrize("scheme", EVERY)
def test_a_lost_or_altered_part_is_never_decoded(scheme):
    whole, meant = encoded(scheme)
    for name in whole.keys() - {"norm"}:
        changed = [
            whole | {name: alter(whole[name]).contiguous()} for alter in ALTERATIONS.values()
        ]
        if name != "m.g_idx" or EVERY[scheme].settings["desc_act"]:  # else it is implied
            changed.append({key: tensor for key, tensor in whole.items() if key != name})
        for stored in changed:
            try:
                left = decoded(stored, EVERY[scheme].settings)
            except ckpt.CkptError as error:
                assert error.code == "file-corrupt"
            else:  # what is left over, or has another shape than the config's, is refused later
                assert all(not t.reader or t.shape != meant.shape for t in left.values())


@pytest.mark.parametrize("scheme", EVERY)
def test_odd_settings_give_an_error_or_the_right_values(scheme):
    stored, meant = encoded(scheme)
    lazy = {name: tensors.lazy(tensor) for name, tensor in stored.items()}

    def variants(settings):
        for key, value in settings.items():
            for odd in (None, 0, -3, 2**62, 1.5, "x", [], [1], {"a": 1}):
                yield settings | {key: odd}
            if isinstance(value, dict):
                yield from (settings | {key: inner} for inner in variants(value))

    for settings in variants(EVERY[scheme].settings):
        # Nothing but the config tells GPTQ's versions apart, and the first is the default.
        if settings.get("checkpoint_format") or "v2" not in scheme:
            try:
                if not quantized.unreadable_layout("q", settings, lazy):
                    dense = quantized.dequantize("q", lazy, settings)
                    assert all(tensors.load(dense.tensors[n]).equal(meant) for n in dense.decoded)
            except ckpt.CkptError as error:
                assert error.code == "file-corrupt"


def test_a_group_index_out_of_range_is_damage():
    stored, _ = encoded("gptq-v2-act-order")
    stored["m.g_idx"][7] = 3
    with pytest.raises(ckpt.CkptError, match="outside the 3"):
        decoded(stored, EVERY["gptq-v2-act-order"].settings)


def test_float16_is_rounded_as_numpy_rounds_it():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
    sound = np.concatenate([exact, ties, *near, np.float32([1e-45, 1e-30, 65519.99])])
    for numbers in (sound, -sound, np.float32([65520, 1]), np.float32([np.nan, -np.inf])):
        output = memoryview(bytearray(2 * len(numbers)))
        values.encode(numbers, dtypes.F16, output)
        with np.errstate(over="ignore"):
            assert bytes(output) == numbers.astype(np.float16).tobytes()
