"""Writes random programs around one attention, and knows of each whether the pass must rewrite it."""

import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

N = 40
sdpa = F.scaled_dot_product_attention


@torch.library.custom_op("programs::halve", mutates_args=("x",))
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


@torch.compiler.allow_in_graph
def opaque_halve(x):
    return x.mul_(0.5).sum()


VIEWS = ["{}", "{}.data", "{}.detach()", "{}.swapaxes(0, -1)", "{}.ravel()", "{}.tensor_split(2, -1)[0]", "{}[..., 1:]"]
VIEWS += ["{}.unfold(-1, 2, 4)", "torch.broadcast_tensors({}, torch.ones(()))[0]", "{}.type_as({})", "+{}"]
VIEWS += ["torch.einsum('...i->i...', {})", "{}.as_strided((9,), (2,))", "F.dropout({}, 0.5, False)"]
FLOAT_WRITES = ["w.mul_(0.5)", "w *= 0.5", "w **= 2", "w %= 0.7", "w[...] = 0.3", "F.leaky_relu(w, 0.1, True)"]
FLOAT_WRITES += ["torch._foreach_mul_([w], 0.5)", "torch.relu_(w)", "halve(w)", "opaque_halve(w)", "w.copy_(w * 0.5)"]
INTEGER_WRITES = ["w %= 7", "w >>= 1", "w.clamp_(max=9)", "w[...] = 3", "w ^= 5", "torch._foreach_mul_([w], 2)"]
BOOL_WRITES = ["w.fill_(True)", "w |= True", "w[...] = True", "w.logical_or_(~w)"]
MASKS = ["i[None] <= i[:, None]", "(i[:, None] - i).abs() < 9", "(i <= i[:, None]) & real", "real[None].clone()"]
MASKS += ["torch.ones(N, N, dtype=torch.bool).tril(2)", "~(i > i[:, None])", "(i[:, None] - i).abs() <= sys.maxsize"]
MASKS += ["(i - i[:, None] > -sys.maxsize) & (i // 8 == i[:, None] // 8)", "(i[:, None] - i) % 3 == 0"]
PRODUCTS = ["q @ k.mT", "torch.matmul(q, other=k.transpose(2, 3))", "torch.einsum('bhid,bhjd->bhij', q, k)"]
SCALES = ["s = s / 4", "s = 0.25 * s", "s /= 4", "s.mul_(0.25)", "s = s / torch.full((), fill_value=4.0)"]
SCALES += ["s = torch.tensor(0.25) * s", "s = s / torch.tensor(16.0).sqrt()", "s = s / torch.tensor(4.9, dtype=int)"]
SCALES += ["s = s.double() / 4; s = s.float()", "s = s / math.sqrt(q.size(-1))"]
FILLS = ["s = s.masked_fill(~mask, -math.inf)", "s.masked_fill_(~mask, -1e9)", "s = torch.where(mask, s, -1e9)"]
FILLS += ["s = s.masked_fill(mask=~(mask & real[:, None]), value=-1e9)", "s += torch.where(mask, 0, -math.inf)"]
FILLS += ["s = torch.where(mask, 0, -1e9) + s", "s = s.where(mask, other=-math.inf)"]
SOFTMAXES = ["p = s.softmax(-1)", "p = F.softmax(input=s, dim=3)", "p = F.dropout(torch.softmax(s, -1), 0.3, False)"]
RESULTS = ["out = p @ v", "out = p.contiguous().matmul(v)", "out = torch.einsum('bhij,bhjd->bhid', p, v)"]
RESULTS += ["out = p.bfloat16() @ v.bfloat16()", "with torch.autocast('cpu', torch.bfloat16): out = p @ v"]
BUFFERED = "buffer = v.new_zeros(2, *q.shape); torch.matmul(p, v, out=buffer[1]); out = buffer"
# After each of these, staying dense is right.
LOGIT_HAZARDS = ["kept.append(s)", "kept.append(s.amax(-1))", "s[..., 0] = 0", "s.diagonal(0, 2, 3).zero_()"]
LOGIT_HAZARDS += ["with torch.no_grad(): s.mul_(2)", "s = s.detach()", "s = 0.5 * s + 0.5 * s.detach()", "s = s.tanh()"]
LOGIT_HAZARDS += ["c = torch.tensor(4.0); c.sqrt_(); s = s / c", "s.transpose_(2, 3)", "s = s.clamp(max=1)"]
LOGIT_HAZARDS += ["c = torch.zeros_like(s); kept.append(c); s = c.add_(s)", "s = s + s"]


class Program(NamedTuple):
    source: str
    trains: bool
    is_safe: bool

    def function(self):
        exec(
            compile(self.source, f"<program {hash(self.source)}>", "exec"),
            names := {**globals(), "math": math, "sys": sys},
        )
        return names["program"]

    def run(self, function):
        """The outputs, the inputs as they are afterwards, and the gradients."""
        generator = torch.Generator().manual_seed(0)
        leaves = [torch.randn(1, 2, N, 16, generator=generator).requires_grad_(self.trains) for _ in range(3)]
        inputs = [*(x * 1 for x in leaves), torch.arange(N) % 8 < 6]
        outputs = function(*inputs)
        gradients = []
        if self.trains and outputs[0].requires_grad:
            loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in outputs if x.requires_grad)
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return [*outputs, *inputs, *gradients]


def write(rng, target):
    writes = {"mask": BOOL_WRITES, "real": BOOL_WRITES, "i": INTEGER_WRITES}.get(target, FLOAT_WRITES)
    view = rng.choice(VIEWS if writes is FLOAT_WRITES else VIEWS[:8])
    return f"w = {view.format(target, target)}; {rng.choice(writes)}"


def generate(rng):
    trains, is_safe = rng.random() < 0.5, True
    lines = ["kept, i = [], torch.arange(N)", f"mask = {rng.choice(MASKS)}"]

    def maybe(chance, line):
        lines.extend([line] * (happens := rng.random() < chance))
        return happens

    if rng.random() < 0.3:
        lines.append("k0, v0 = k[:, :1] * 1, v[:, :1] * 1")
        repeat = rng.choice(["{}0.repeat_interleave(2, 1)", "{}0[:, :, None].expand(1, 1, 2, N, 16).flatten(1, 2) * 1"])
        lines.append(
            f"with torch.set_grad_enabled({rng.random() < 0.7}): k, v = {repeat.format('k')}, {repeat.format('v')}"
        )
        maybe(0.5, write(rng, rng.choice(["k0", "v0"])))
    maybe(0.6, write(rng, rng.choice(["mask", "mask", "i", "real", "q", "k"])))
    maybe(0.2, "kept.append(mask)")
    if rng.random() < 0.35:
        lines.append(f"out = sdpa({rng.choice(['q', 'q', 'q[:, :1]'])}, k, v, {rng.choice(['mask', 'mask', 'None'])})")
    else:
        weights = [f"s = {rng.choice(PRODUCTS)}", rng.choice(SCALES), rng.choice([*FILLS, "pass"])]
        if hazard := rng.choice([None] * 4 + [rng.choice(LOGIT_HAZARDS), write(rng, rng.choice(["q", "k", "mask"]))]):
            weights.insert(rng.randint(1, 3), hazard)
        weights.append(rng.choice(SOFTMAXES))
        lines += ["with torch.no_grad():", *(f"    {x}" for x in weights)] if rng.random() < 0.2 else weights
        is_safe = not maybe(0.08, rng.choice(["kept.append(p)", "p[..., 0] = 0"])) and not hazard
        maybe(0.2, write(rng, rng.choice(["v", "i"])))
        lines.append(rng.choice(RESULTS + [BUFFERED] * 2 * (not trains)))
    maybe(0.4, write(rng, rng.choice(["out", "out", "mask", "real", "q"])))
    is_safe &= not maybe(0.05, rng.choice(["out.transpose_(1, 2)", "q.transpose_(2, 3)", "mask.t_()"]))
    body = "\n".join(f"    {line}" for line in [*lines, "return out, *kept"])
    return Program(f"def program(q, k, v, real):\n{body}\n", trains, is_safe)
