"""Tiny models of any type that transformers has, and what its own functions make of them."""

import json
import os
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import shardkeep as sk

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

#: More experts than ten, so that their order as numbers is not their order as text.
EXPERTS = 12
_SIZES = [
    (("vocab", "n_special"), 96),
    (("per_tok", "top_k", "topk", "moe_k", "shared_expert", "n_group", "expert_groups"), None),
    (("num_experts", "num_local_experts", "routed_experts"), EXPERTS),
    (("key_value_heads", "kv_heads", "query_groups"), 2),
    (("attention_heads", "n_head", "num_heads"), 4),
    (("intermediate", "ffn", "d_ff", "n_inner", "dff", "mlp_dim"), 48),
    (("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "hidden_dim", "embedding_size"), 32),
    (("head_dim", "kv_channels", "d_kv", "head_size", "d_head"), 8),
    (("lora_rank", "position_embeddings", "n_positions", "n_ctx", "max_seq_len"), 16),
]
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers", "depth")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 1, "mamba_d_state": 8, "mamba_d_ssm": None}
#: What the rules above leave inconsistent, or a type's default config leaves out.
_AMENDED = {
    **dict.fromkeys(["bamba", "falcon_h1", "granitemoehybrid"], _MAMBA),
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 3},
    },
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "deepseek_v3": {"num_key_value_heads": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": None, "num_key_value_heads": 4},
}
_LARGEST = 60_000_000  # parameters


def _shrunk(values, layers):
    def shrink(name, value):
        if isinstance(value, dict):
            return _shrunk(value, layers)
        if type(value) is not int:
            return value
        if name.endswith(("token_id", "token_index", "pad_index")):
            return min(value, 3)
        if layers and name in _LAYERS:
            return min(value, layers)
        if name == "shared_expert_intermediate_size":
            return min(value, 40)
        size = next((size for words, size in _SIZES if any(word in name for word in words)), None)
        return min(value, size or value)

    depth = next((values[name] for name in _LAYERS if type(values.get(name)) is int), None)
    small = {name: shrink(name, value) if isinstance(name, str) else value for name, value in values.items()}
    return {k: v[:layers] if isinstance(v, list) and len(v) == depth else v for k, v in small.items()}


def tiny_config(model_type, auto=AutoModelForCausalLM, **changes):
    """The type's default config, made small. Some types need all their layers, and a few their own sizes."""
    config_class, error = CONFIG_MAPPING[model_type], None
    changes = _AMENDED.get(model_type, {}) | changes
    defaults = config_class().to_dict()
    for values in _shrunk(defaults, 2), _shrunk(defaults, 6), _shrunk(defaults, None), defaults:
        if values.get("first_k_dense_replace"):
            values["first_k_dense_replace"] = 1
        try:
            config = config_class.from_dict(values | changes)
            with torch.device("meta"):
                if (count := auto.from_config(config).num_parameters()) <= _LARGEST:
                    return config_class.from_dict(values | changes)
            error = error or ValueError(f"it has {count:,} parameters")
        except Exception as raised:
            error = error or raised
    raise error


def tiny(model_type, auto=AutoModelForCausalLM, seed=0, **changes):
    """A model in which no two weights are alike, not even those that start as ones or zeros."""
    torch.manual_seed(seed)
    return randomized(auto.from_config(tiny_config(model_type, auto, **changes)), seed).eval()


def randomized(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 8)
    return model


def on_meta(folder, auto=AutoModelForCausalLM, **options):
    with torch.device("meta"):
        return auto.from_config(transformers.AutoConfig.from_pretrained(folder), **options).eval()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def tensors_of(model):
    """Every parameter and buffer, also those that no checkpoint holds."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: whole(tensor.detach()) for name, tensor in named}


def weights_in(folder):
    return {name: each for file in sorted(folder.glob("*.safetensors")) for name, each in load_file(file).items()}


def differences(ours, theirs):
    """The names under which two dicts of tensors differ in any bit."""

    def same(a, b):
        bits = (each.cpu().contiguous().view(-1).view(torch.uint8) for each in (a, b))
        return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*bits)

    return sorted(ours.keys() ^ theirs.keys()) + [
        n for n in ours.keys() & theirs.keys() if not same(ours[n], theirs[n])
    ]


def opened(folder, auto=AutoModelForCausalLM, **options):
    """What `from_pretrained` gives, if it has no complaint."""
    model, info = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(4, 16).view(2, 6)).logits


def round_trip(folder, auto=AutoModelForCausalLM):
    """Load the folder `theirs` into a meta model, and export that both ways. Return what differs from transformers."""
    reference, info = auto.from_pretrained(folder / "theirs", output_loading_info=True)
    model = on_meta(folder / "theirs", auto)
    report = sk.load(model, folder / "theirs", device="cpu")
    random = {*info["missing_keys"], *report.missing}  # each draws its own
    loaded = [name for name in differences(tensors_of(model), tensors_of(reference)) if name not in random]
    sk.export(model, folder / "exported", to="hf")
    sk.save({"model": model}, folder / "saved", files=report.files)
    sk.convert(folder / "saved", folder / "converted", to="hf")
    expected = weights_in(folder / "theirs")
    written = {name: differences(weights_in(folder / name), expected) for name in ("exported", "converted")}
    return {name: found for name, found in ({"loaded": loaded} | written).items() if found}


def quantize(source, target, block=(16, 16), method="fp8", ending="_scale_inv"):
    """Copy a folder with its projections in FP8, and return their values in float32. `block=None` scales by tensor."""
    target.mkdir()
    stored, values = weights_in(source), {}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        weight = stored[name].float()
        rows, columns = block or weight.shape
        counts = (-(-weight.shape[0] // rows), -(-weight.shape[1] // columns))
        scales = (1 + torch.rand(counts, generator=torch.Generator().manual_seed(len(values)))) / 300
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: weight.shape[0], : weight.shape[1]]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name + ending] = scales if block else scales.reshape(())
        values[name] = stored[name].float() * spread
    save_file(stored, target / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": block}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (target / "config.json").write_text(json.dumps(config))
    return values


def with_weights(source, target, changed):
    """Copy a folder, with other values for some weights."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    weights = {name: each for name, each in (weights_in(source) | changed).items() if each is not None}
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def sharded(model, device="cpu"):
    """Under FSDP2, over all ranks."""
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    layers = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model
