"""Sets up Triton's interpreter, which runs the portable kernels where there is no GPU."""

import dataclasses
import os

import torch


def install():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

    # With this, each sum or product of integers is eight operations, for a check that only debugging reads.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    # Interpreted, `constant - tensor` comes out as a constant that holds a tensor, which Triton 3.8 then refuses.
    tl.constexpr.__new__ = lambda kind, value=None: value if isinstance(value, tl.tensor) else object.__new__(kind)

    # A comparison keeps its operands' type, so a scalar one broadcasts to integers, which Triton 3.9 refuses as a mask.
    splat = interpreter_builder.create_splat

    def splat_truths(kind, scalar):
        return splat(kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    interpreter_builder.create_splat = splat_truths

    # Its rounding to FP8 loses the carry into the exponent, so that 15.9 becomes 8.
    convert = interpreter_builder.create_fp_to_fp

    def convert_rightly(x, kind, rounding):
        if kind.scalar != tl.float8e4nv:
            return convert(x, kind, rounding)
        return TensorHandle(torch.tensor(x.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), kind.scalar)

    interpreter_builder.create_fp_to_fp = convert_rightly

    # Every call between jit functions patches the whole language again, which takes most of a kernel's time.
    # Once for each module in each launch is enough.
    launch, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch_afresh(self, *arguments, **named):
        patched.clear()
        return launch(self, *arguments, **named)

    def call_quickly(self, *arguments, **named):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **named)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **named)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch_afresh, call_quickly
    _remember_types()


def _remember_types():
    """Half of what is left goes to working out the same few types and shapes for every value."""
    import triton.language as tl
    from triton.runtime import interpreter

    numpy_type, make_block, make_tensor = interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__
    numpy_types, blocks, tensors = {}, {}, {}

    def known_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    def known_block(self, element_ty, shape):
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    interpreter._get_np_dtype = known_numpy_type
    tl.block_type.__init__, tl.tensor.__init__ = known_block, known_tensor
