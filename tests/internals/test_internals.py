"""Each test fails when a library changes the private name that lightning_fer/internals uses."""

import signal
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.svm import SVC

from lightning_fer import FeaData, FeaModel
from lightning_fer.internals import boosting, sklearn_private, torch_private


def test_efficientnet_uses_the_replaced_squeeze_excite_class():
    assert type(timm.create_model("efficientnet_b0").blocks[1][0].se) is torch_private.SqueezeExcite


def test_tensor_version_changes_after_in_place_operation():
    tensor = torch.zeros(2)
    original = torch_private.get_tensor_versions(tensor)
    assert torch_private.get_tensor_versions(tensor) == original != torch_private.get_tensor_versions(tensor.add_(1))


def test_disable_buffer_broadcast_reaches_ddp():
    strategy = DDPStrategy(parallel_devices=[torch.device("cpu")])
    torch_private.disable_buffer_broadcast(strategy)
    strategy.model = FeaModel()
    with mock.patch("lightning.pytorch.strategies.ddp.DistributedDataParallel") as wrapper:
        strategy.configure_ddp()
    assert wrapper.call_args.kwargs["broadcast_buffers"] is False


def test_disable_signal_handlers_keeps_sigterm_handler(data):
    class HandlerRecorder(Callback):
        def on_train_start(self, *_):
            handlers.append(signal.getsignal(signal.SIGTERM))

    handlers, original = [], signal.getsignal(signal.SIGTERM)
    for is_disabled in (False, True):
        trainer = Trainer(fast_dev_run=True, callbacks=[HandlerRecorder()])
        if is_disabled:
            torch_private.disable_signal_handlers(trainer)
        trainer.fit(FeaModel(), FeaData(root=data))
    assert [handler is original for handler in handlers] == [False, True]


def test_check_parameters_rejects_invalid_value():
    sklearn_private.check_parameters(SVC(C=1))
    with pytest.raises(ValueError, match="'C'"):
        sklearn_private.check_parameters(SVC(C=-1))


@pytest.mark.parametrize(
    ("max_depth", "learning_rate", "is_weighted"), [(2, 0.1, True), (10, 0.5, False), (5, 50, True)]
)
def test_fast_leaf_update_fits_identical_trees(max_depth, learning_rate, is_weighted):
    rng = np.random.default_rng(max_depth)
    features, labels = rng.random((500, 6)), rng.integers(4, size=500)
    weights = rng.uniform(0.5, 2, 500) if is_weighted else None
    options = {"n_estimators": 8, "max_depth": max_depth, "learning_rate": learning_rate, "random_state": 0}
    expected = GradientBoostingClassifier(**options).fit(features, labels, weights)
    model = GradientBoostingClassifier(**options)
    with (
        mock.patch.object(boosting, "_update_leaves", wraps=boosting._update_leaves) as update,
        boosting.use_fast_leaf_updates(model, labels),
    ):
        model.fit(features, labels, weights)
    assert update.call_count == 8 * 4
    np.testing.assert_array_equal(model.decision_function(features), expected.decision_function(features))


def test_registries_reflect_new_hooks_and_tensors():
    layer = torch.nn.Linear(1, 1)
    hooks, tensors = torch_private.get_hook_registries([layer]), torch_private.get_tensor_registries([layer])
    for register in (
        layer.register_forward_pre_hook,
        layer.register_forward_hook,
        layer.register_full_backward_pre_hook,
        layer.register_full_backward_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        assert not any(hooks)
        with register(print):
            assert any(hooks)
    layer.weight = torch.nn.Parameter(torch.ones(1, 1))
    assert tensors[0]["weight"] is layer.weight


def test_copy_tensors_preserves_values_and_strides():
    tensor = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    missing, copy = torch_private.copy_tensors([None, tensor])
    assert missing is None and copy.data_ptr() != tensor.data_ptr()
    torch.testing.assert_close(copy, tensor, rtol=0, atol=0, check_stride=True)
