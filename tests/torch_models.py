"""Functions as PyTorch modules. Importing it skips a file of tests if PyTorch is absent."""

import pytest

torch = pytest.importorskip("torch")


def module_of(function):
    class Function(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return Function().eval()


def exported(model, examples, shapes, folder=None, **options):
    program = torch.export.export(model, examples, dynamic_shapes=shapes, **options)
    if not folder:
        return program
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"
