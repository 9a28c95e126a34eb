"""Every method of PEFT's: those that a test proves we merge, and why we refuse the others."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    name: str  # as its paper spells it
    prefix: str  # how the names of its tensors start, below the module that they adapt
    changes_bias: bool = False
    # Its layers cut their matrices from ones that are made for the model's largest layers.
    is_sized_by_largest: bool = False
    # Its tensors are trained copies of the module's own, so there is no arithmetic.
    copies_modules: bool = False


LORA = "LORA"
# By `peft_type`. LoRA has its own, faster path. A row here needs a config in `fixtures/methods.py`.
MERGED = {
    "ADALORA": Method("AdaLoRA", "lora_"),
    "BEFT": Method("BEFT", "beft_", changes_bias=True),
    "BOFT": Method("BOFT", "boft_"),
    "C3A": Method("C3A", "c3a_"),
    "DEFT": Method("DEFT", "deft_"),
    "DELORA": Method("DeLoRA", "delora_"),
    "FOURIERFT": Method("FourierFT", "fourierft_"),
    "GLORA": Method("GLoRA", "glora_", changes_bias=True),
    "GRALORA": Method("GraLoRA", "gralora_"),
    "HIRA": Method("HiRA", "hira_"),
    "HRA": Method("HRA", "hra_"),
    "IA3": Method("IA3", "ia3_", changes_bias=True),
    "LN_TUNING": Method("LN tuning", "ln_tuning_", copies_modules=True),
    "LOHA": Method("LoHa", "hada_"),
    "LOKR": Method("LoKr", "lokr_"),
    "MISS": Method("MiSS", "miss_"),
    "OFT": Method("OFT", "oft_"),
    "OSF": Method("OSF", "osf_"),
    "PACA": Method("PaCA", "paca_"),
    "PEANUT": Method("PEANuT", "peanut_"),
    "PVERA": Method("PVeRA", "pvera_", is_sized_by_largest=True),
    "RANDLORA": Method("RandLoRA", "randlora_", is_sized_by_largest=True),
    "ROAD": Method("RoAd", "road_", changes_bias=True),
    "SHIRA": Method("SHiRA", "shira_"),
    "SUPERTUNING": Method("Super-tuning", "supertuning_"),
    "VBLORA": Method("VB-LoRA", "vblora_"),
    "VERA": Method("VeRA", "vera_", is_sized_by_largest=True),
    "WAVEFT": Method("WaveFT", "waveft_"),
}

_IN_THE_PROMPT = "adds vectors to the prompt and changes no weight"
# No merge by anyone can express these.
NOT_WEIGHT_CHANGES = {
    "ADAPTION_PROMPT": f"adaption prompt {_IN_THE_PROMPT}",
    "CARTRIDGE": f"a cartridge {_IN_THE_PROMPT}",
    "CPT": f"CPT {_IN_THE_PROMPT}",
    "MULTITASK_PROMPT_TUNING": f"multitask prompt tuning {_IN_THE_PROMPT}",
    "PREFIX_TUNING": f"prefix tuning {_IN_THE_PROMPT}",
    "PROMPT_TUNING": f"prompt tuning {_IN_THE_PROMPT}",
    "P_TUNING": f"P-tuning {_IN_THE_PROMPT}",
    "LILY": "Lily weighs its experts anew for each input",
    "POLY": "Poly picks its weights by each row's task",
    "SHADOW": "ShadowPEFT runs a second network beside the model",
    "XLORA": "XLoRA weighs its adapters anew for each token",
}
# One layer of these cannot be rebuilt from its own tensors.
NOT_BY_LAYER = {
    "FROD": "FRoD starts from a decomposition of all of the base's layers at once",
    "PSOFT": "PSOFT depends on the signs that one machine's SVD chose, which no file records",
    "TINYLORA": "TinyLoRA seeds each layer by its place among all of them",
    "UNILORA": "UniLoRA deals one vector out over all of the layers",
}
