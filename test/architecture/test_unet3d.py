import keras
import numpy as np
import pytest
import torch

from fe.architecture import pytorch, tensorflow


@torch.no_grad()
def test_both_frameworks_compute_the_same():
    module, model = (package.UNet3D(2, 3, width=2, levels=3) for package in (pytorch, tensorflow))
    steps = [*module.encoders, *(part for pair in zip(module.ups, module.decoders, strict=True) for part in pair)]
    weights = [weight.normal_().numpy() for part in (*steps, module.head) for weight in part.parameters()]
    model.set_weights([weight.transpose(2, 3, 4, 1, 0) if weight.ndim == 5 else weight for weight in weights])
    x = torch.randn(2, 2, 8, 12, 16)
    found = keras.ops.convert_to_numpy(model(x.movedim(1, -1).numpy()))
    np.testing.assert_allclose(found, module(x).movedim(1, -1), atol=1e-3)
    with pytest.raises(ValueError, match="multiples of 4"):
        module(x[..., :10])
