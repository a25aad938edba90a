import logging

import onnxruntime

from ptqflow.runtime.session import CPU, CUDA, choose_providers


def test_cuda_is_taken_when_present_and_its_absence_is_logged(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    assert choose_providers(["auto"]) == [CUDA, CPU] and not caplog.text
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    assert choose_providers(["auto"]) == [CPU]
    assert "falling back to the CPU" in caplog.text
