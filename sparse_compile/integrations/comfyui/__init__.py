"""ComfyUI's nodes. Only `nodes.py` imports ComfyUI."""
