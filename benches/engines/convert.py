"""Writes a Llama's weights in each peer's formats: `convert MODEL FOLDER`. What exists is kept.

The 8-bit copies come from each peer's own quantizer, with its defaults.
"""

import ctypes
import logging
import subprocess
import sys
from pathlib import Path


def export_openvino(model: str, path: Path) -> None:
    # This format leaves weights that have 16 bits in their own type.
    flags = "--task text-generation-with-past --weight-format fp16"
    command = ["optimum-cli", "export", "openvino", "--model", model, *flags.split(), path]
    subprocess.run(command, check=True)


def quantize_openvino(_: str, path: Path) -> None:
    import nncf
    import openvino as ov

    source = path.with_name("openvino-bfloat16")
    path.mkdir(exist_ok=True)
    for file in source.iterdir():
        if file.stem != "openvino_model":
            (path / file.name).write_bytes(file.read_bytes())
    graph = nncf.compress_weights(ov.Core().read_model(source / "openvino_model.xml"))
    ov.save_model(graph, path / "openvino_model.xml", compress_to_fp16=False)


def export_gguf(model: str, path: Path) -> None:
    import gguf
    import torch
    import transformers

    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    config, writer = stock.config, gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError(f"{model} is not a Llama with plain RoPE")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in stock.requires_grad_(False).named_parameters():
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, not halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        name = names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 2:
            writer.add_tensor(
                name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(_: str, path: Path) -> None:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    source = path.with_name("bfloat16.gguf")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


WRITERS = {
    "openvino-bfloat16": export_openvino,
    "openvino-int8": quantize_openvino,
    "bfloat16.gguf": export_gguf,
    "int8.gguf": quantize_gguf,
}


def main(model: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, write in WRITERS.items():
        if not (folder / name).exists():
            write(model, unfinished := folder / f"{name}.unfinished")
            unfinished.rename(folder / name)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
