"""Builds the model classes of transformers at tiny size, merges a LoRA into each and verifies it.

python -m benchmarks.sweep [--all] [-k TEXT] [--results FILE]

By default it takes one class for each model type. Each class runs in a forked process, with limits
on its memory and time. With --results, a run that was stopped goes on where it was.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import os
import resource
import tempfile
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import peft
import psutil
import torch
import transformers
from transformers.models.auto import modeling_auto

import ckpt
from ckpt.model.libraries import hub_kernels, quiet
from ckpt.wording import cause

CPU_SECONDS = 10
WALL_SECONDS = 300  # for a process that waits, and uses no processor
EXTRA_MEMORY_BYTES = 3 * 2**30
MAX_PARAMETERS = 30_000_000
VOCABULARY = 320
# The Auto tables in which a model type's representative is looked for, before all the others.
PREFERRED = """
    FOR_IMAGE_TEXT_TO_TEXT FOR_SEQ_TO_SEQ_CAUSAL_LM FOR_SPEECH_SEQ_2_SEQ FOR_MASKED_LM FOR_CAUSAL_LM
    """.split()
# The most that each setting may be.
WIDTHS = {
    32: """
        hidden_size d_model n_embd n_embed dim embed_dim embedding_size embedding_dim hidden_dim
        emb_dim d_embed projection_dim out_hidden_size word_embed_proj_dim encoder_hidden_size
        decoder_hidden_size pooler_hidden_size mm_hidden_size text_hidden_size output_dim
        intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim decoder_ffn_dim mlp_dim
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size lru_width
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size attention_hidden_size
        dense_intermediate_size decoder_intermediate_size qk_head_dim mamba_d_head mamba_head_dim
        """,
    16: """
        head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank v_head_dim qk_rope_head_dim
        qk_nope_head_dim linear_key_head_dim linear_value_head_dim chunk_size mamba_chunk_size
        """,
    8: "rotary_dim mamba_d_state ssm_state_size state_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: """
        num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        encoder_attention_heads decoder_attention_heads decoder_num_attention_heads num_kv_heads
        num_experts_per_tok moe_topk moe_k mamba_n_heads mamba_num_heads linear_num_key_heads
        linear_num_value_heads
        """,
    1: "n_group n_groups mamba_n_groups topk_group first_k_dense_replace",
    VOCABULARY: """
        vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input
        entity_vocab_size
        """,
}
DEPTHS = """
    num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers decoder_num_hidden_layers depth
    """.split()
LIMITS = {key: limit for limit, keys in WIDTHS.items() for key in keys.split()}


def model_classes(every: bool) -> list[str]:
    names = [f"MODEL_{task}_MAPPING_NAMES" for task in PREFERRED] + ["MODEL_MAPPING_NAMES"]
    names += [name for name in sorted(vars(modeling_auto)) if name.endswith("_MAPPING_NAMES")]
    by_type: dict[str, list[str]] = {}
    for table in (getattr(modeling_auto, name) for name in names if name.startswith("MODEL_")):
        for model_type, found in table.items():
            by_type.setdefault(model_type, []).extend([found] if isinstance(found, str) else found)
    return sorted({name for found in by_type.values() for name in (found if every else found[:1])})


def shrunk(settings: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """Make a config narrow, and cut it to this many layers unless that is None."""
    depths = [settings[key] for key in DEPTHS if type(settings.get(key)) is int]
    result, patch = {}, settings.get("patch_size")
    for key, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            value = shrunk(value, layers)
        elif type(value) is int and key in LIMITS:
            value = min(value, LIMITS[key])
        elif type(value) is int and "token_i" in key and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 61
        elif layers and type(value) is int and key in DEPTHS:
            value = min(value, layers)
        elif layers and isinstance(value, list) and len(value) in depths and len(value) > 4:
            value = [*value[: layers - 1], value[-1]]  # one entry for each layer
        elif key == "depths" and isinstance(value, list | tuple) and type(value[0]) is int:
            value = [1 for _ in value]
        elif key == "image_size" and "depths" not in settings and type(value) is type(patch) is int:
            value = min(value, 4 * patch)
        result[key] = value
    return result


def build(name: str) -> Any:
    """Build the class with two layers, or with all of them if its config will not have that."""
    cls = getattr(transformers, name)
    defaults = cls.config_class().to_dict()

    def attempt(layers: int | None) -> Any:
        config = cls.config_class.from_dict(shrunk(copy.deepcopy(defaults), layers))
        with torch.device("meta"):
            parameters = cls(copy.deepcopy(config)).num_parameters()
        if parameters > MAX_PARAMETERS:
            raise ValueError(f"it still has {parameters:,} parameters")
        return cls(config).float().eval()

    try:
        return attempt(2)
    except Exception:  # if the second attempt fails too, its error is the one to report
        return attempt(None)


def save_inputs(model: Any, folder: Path) -> None:
    """Save the model, and a LoRA on its first and last 8 linear layers, or else convolutions."""
    model.save_pretrained(folder / "base")
    head, conv1d = model.get_output_embeddings(), transformers.pytorch_utils.Conv1D
    modules = {name: module for name, module in model.named_modules() if module is not head}
    targets = [n for n, m in modules.items() if type(m) in (torch.nn.Linear, conv1d)] or [
        n for n, m in modules.items() if type(m) is torch.nn.Conv2d and m.groups == 1
    ]
    targets = list(dict.fromkeys([*targets[:8], *targets[-8:]]))
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config)
    wrapped.save_pretrained(folder / "adapter", save_embedding_layers=False)


def outcome(name: str, folder: Path) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        save_inputs(build(name), folder)
    except Exception as error:  # a constructor can raise anything
        return "not built", cause(error)
    try:
        merged = ckpt.merge(
            folder / "adapter", base=folder / "base", output=folder / "merged", verify=True
        )
    except ckpt.CkptError as error:
        return error.code, error.message.replace(f"{folder}{os.sep}", "")
    except Exception as error:  # a bug of ours
        return "crashed", cause(error)
    checked = merged.verification
    assert checked is not None
    if checked.modules_exercised < checked.modules:
        return "verified in part", f"{checked.modules_exercised} of {checked.modules} modules ran"
    return "verified", ""


def bounded_outcome(name: str) -> tuple[str, str]:
    def child(sender: Connection, folder: Path) -> None:
        limit = psutil.Process().memory_info().vms + EXTRA_MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        sender.send(outcome(name, folder))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, receiver:
        process = context.Process(target=child, args=(sender, Path(scratch)))
        process.start()
        sender.close()
        try:
            if receiver.poll(WALL_SECONDS):
                return receiver.recv()
            return "stopped", f"no result after {WALL_SECONDS} s"
        except EOFError:
            process.join()
            return "stopped", f"status {process.exitcode}, with a limit of {CPU_SECONDS} s of CPU"
        finally:
            process.kill()
            process.join()


def report(results: dict[str, tuple[str, str]]) -> None:
    for name, (kind, reason) in sorted(results.items(), key=lambda item: (item[1][0], item[0])):
        if kind != "verified":
            print(f"{kind}: {name}: {reason}")
    versions = f"transformers {transformers.__version__}, PEFT {peft.__version__}"
    print(f"\n{len(results)} classes, with {versions}")
    for kind, number in Counter(kind for kind, _ in results.values()).most_common():
        print(f"{number:>6} {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="every class that an Auto class names")
    parser.add_argument("-k", action="append", help="only classes whose name holds this text")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the results in")
    args = parser.parse_args()
    names = [n for n in model_classes(args.all) if any(text in n for text in args.k or [""])]
    is_resumed = args.results and args.results.is_file()
    results = json.loads(args.results.read_text()) if is_resumed else {}

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a backbone there
    torch.set_num_threads(1)
    with quiet(), hub_kernels(allowed=False), tempfile.TemporaryDirectory() as scratch:
        for name in ("T5ForConditionalGeneration", "CLIPModel"):  # so that the forks import little
            outcome(name, Path(scratch, name))
        gc.freeze()
        for name in names:
            if name not in results:
                results[name] = bounded_outcome(name)
                if args.results:
                    args.results.write_text(json.dumps(results, indent=0))
    report({name: results[name] for name in names})


if __name__ == "__main__":
    main()
