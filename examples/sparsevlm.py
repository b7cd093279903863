"""SmolVLM answers a question about a photograph twice: from all its visual tokens, and from those SparseVLM keeps."""

import argparse
import time

import skimage
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

import sparse_compile as sc

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--image", help="a photograph; by default scikit-image's cat")
parser.add_argument("--question", default="What animal is this, and what colour are its eyes?")
parser.add_argument("--keep", type=float, default=0.33, help="the share of visual tokens")
parser.add_argument("--side", type=int, default=1536, help="pixels along the longer side, in tiles of 512")
arguments = parser.parse_args()
torch.set_grad_enabled(False)

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
processor = AutoProcessor.from_pretrained(NAME, size={"longest_edge": arguments.side})
model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=dtype).to(device)
image = Image.open(arguments.image).convert("RGB") if arguments.image else Image.fromarray(skimage.data.chelsea())
chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": arguments.question}]}]
prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
inputs = processor(text=prompt, images=[image], return_tensors="pt").to(device, dtype)

# The vision tower runs once for both answers: pruning saves the language model's time.
features = model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask, return_dict=True)
is_visual = inputs.input_ids[0] == model.config.image_token_id
tokens = model.get_input_embeddings()(inputs.input_ids[0])
tokens[is_visual] = torch.cat([part.flatten(0, -2) for part in features.pooler_output])
places = is_visual.nonzero()[:, 0]
end = int(places[-1]) + 1


def pruned() -> Tensor:
    """Kept tokens stay where they were, among the tile markers, and the merged ones follow them."""
    kept_and_merged, kept = sc.sparsevlm.prune(tokens[places], tokens[end:], max(1, int(arguments.keep * len(places))))
    stays = (~is_visual).index_fill(0, places[kept], True)
    return torch.cat([tokens[:end][stays[:end]], kept_and_merged[len(kept) :], tokens[end:]])


def answer(sequence: Tensor, length: int) -> str:
    mask = torch.ones(1, len(sequence), dtype=torch.long, device=device)
    ids = model.generate(inputs_embeds=sequence[None], attention_mask=mask, max_new_tokens=length, do_sample=False)
    return processor.decode(ids[0], skip_special_tokens=True).strip()


for name, build in (("all tokens", lambda: tokens), ("pruned", pruned)):
    text = answer(build(), 24)
    start = time.perf_counter()
    answer(sequence := build(), 1)
    print(f"{name}: {len(sequence)} tokens, {time.perf_counter() - start:.2f} s to the first word: {text}")
