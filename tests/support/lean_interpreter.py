"""Spares Triton's interpreter the work that has no bearing on what a kernel computes. That is half of its time."""

import dataclasses

from triton.language import core
from triton.runtime import interpreter


def trim(patch):
    _skip_unused_overflow_tests(patch)
    _patch_the_language_once_a_launch(patch)
    _remember_numpy_types(patch)
    _remember_block_types(patch)
    _remember_tensor_shapes(patch)


def _skip_unused_overflow_tests(patch):
    """It does each integer sum again in 64 bits, and then compares the two only in debug mode."""
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug))


def _patch_the_language_once_a_launch(patch):
    """It walks all of `triton.language` at each call of a device function, though the patches last until the end."""
    patch_language, launch, patched_for = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched_for:
            return None
        patched_for.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **keywords):
        patched_for.clear()
        return launch(*arguments, **keywords)

    patch.setattr(interpreter, "_patch_lang", patch_once)
    patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _remember_numpy_types(patch):
    """It builds their table for each operation."""
    look_up, known = interpreter._get_np_dtype, {}

    def remembered(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    patch.setattr(interpreter, "_get_np_dtype", remembered)


def _remember_block_types(patch):
    """It checks and names a shape again for each result that has it."""
    build, known = core.block_type.__init__, {}

    def remembered(self, element_ty, shape):
        sizes = shape.values if isinstance(shape, core.tuple) else shape
        if (key := (element_ty.name, *map(int, sizes))) not in known:
            build(self, element_ty, shape)
            known[key] = vars(self)
        vars(self).update(known[key])

    patch.setattr(core.block_type, "__init__", remembered)


def _remember_tensor_shapes(patch):
    """It wraps each of a result's sizes anew."""
    build, known = core.tensor.__init__, {}

    def remembered(self, handle, type):
        if type.name not in known:
            build(self, None, type)
            known[type.name] = vars(self).copy()
        vars(self).update(known[type.name], handle=handle)

    patch.setattr(core.tensor, "__init__", remembered)
