"""Every quantization scheme that is decoded, and the layouts that are refused by name."""

from ckpt.formats.quantized import awq, bitsandbytes, compressed_tensors, fp8, gptq, mxfp4
from ckpt.formats.quantized.scheme import Refused, Scheme

SCHEMES = (
    Scheme(
        "bitsandbytes",
        "`quant_state` or `SCB` tensors",
        "NF4 and FP4, with or without double quantization, and int8",
        "bitsandbytes",
        bitsandbytes.find,
        needs_settings=False,
        transposes_conv1d=True,
    ),
    Scheme(
        "FP8",
        "`weight_scale_inv` tensors",
        "A scale for each block or each matrix, and fused experts",
        "fp8",
        fp8.find,
        needs_settings=False,
    ),
    Scheme(
        "GPTQ",
        "`quant_method: gptq`, or a `quantize_config.json`",
        "Versions 1 and 2, with or without act-order, in 2, 3, 4 or 8 bits",
        "gptq",
        gptq.find,
        transposes_conv1d=True,
        adds_zero_biases=True,
    ),
    Scheme(
        "AWQ",
        "`quant_method: awq`, or a `quant_config.json`",
        "The GEMM layout, in 4 bits",
        "awq",
        awq.find,
    ),
    Scheme(
        "compressed-tensors",
        "`quant_method: compressed-tensors`",
        "Integers of up to 8 bits, FP8, NVFP4, MXFP4 and MXFP8, also mixed in one model",
        "compressed-tensors",
        compressed_tensors.find,
        extras=compressed_tensors.EXTRAS,
    ),
    Scheme("MXFP4", "`quant_method: mxfp4`", "The experts of gpt-oss", "mxfp4", mxfp4.find),
)

# Any `quant_method` that is not above is refused too, under that name.
REFUSED = (
    Refused(
        "GPTQ in Marlin's, BitBLAS's or the planar layout",
        "A `checkpoint_format` other than `gptq` and `gptq_v2`",
        "The codes are in another order.",
        "gptq",
        lambda settings, _: gptq.layouts(settings) - gptq.LAYOUTS,
    ),
    Refused(
        "GPTQ in 5 to 7 bits, or in other words than int32",
        "`bits` or `pack_dtype`",
        "The codes are packed in another way.",
        "gptq",
        lambda settings, _: (
            settings.get("bits", 4) not in gptq.BITS
            or (settings.get("pack_dtype") or "int32") not in ("int32", "torch.int32")
        ),
    ),
    Refused(
        "GPTQ with a rotation",
        "`rotation`",
        "The model rotates its activations as it runs, which a dense one does not.",
        "gptq",
        lambda settings, _: settings.get("rotation"),
    ),
    Refused(
        "AWQ in the GEMV, Marlin or llm-awq layout",
        "A `version` other than `gemm`, or `bits` other than 4",
        "The codes are packed in another way.",
        "awq",
        lambda settings, _: awq.layouts(settings) != {"gemm"} or settings.get("bits", 4) != 4,
    ),
    Refused(
        "AWQ with scaled activations",
        "`scales` with no `qweight` beside them, as for Falcon, MPT and BLOOM",
        "The model divides its activations by them, which a dense one does not.",
        "awq",
        lambda _, names: any(
            name.endswith(".scales")
            and name.removesuffix("scales") + "qzeros" not in names
            and name.removesuffix("scales") + "qweight" not in names
            for name in names
        ),
    ),
    Refused(
        "compressed-tensors in a sparse, Marlin, MXFP6, codebook or uncompressed format",
        "`format`, or that of `sparsity_config`",
        "The codes are packed in another way, or are made only as the model runs.",
        "compressed-tensors",
        lambda settings, _: compressed_tensors.formats(settings) - compressed_tensors.FORMATS,
    ),
    Refused(
        "compressed-tensors with transforms",
        "`transform_config`",
        "The model may rotate its activations as it runs, which a dense one does not.",
        "compressed-tensors",
        lambda settings, _: settings.get("transform_config"),
    ),
)
