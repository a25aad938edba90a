import json
import logging
import random
from urllib.parse import quote, urlsplit

import pytest

from ptqflow.utils.redaction import redact, redacted_brief, redacted_logs


@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "HF_ENDPOINT"])
@pytest.mark.parametrize(
    "address",
    [
        "http://alice:{}@server:5000",
        "https://{}@server/mlflow",
        "alice:{}@server:5000",
        "postgresql+psycopg2://alice:{}@server/runs?sslmode=require",
        "postgresql://alice:{}%40server/runs",
        "postgresql://server/runs?user=alice&password={}",
        "https://server/?access={}&a=1",
        "mssql+pyodbc:///?odbc_connect=UID%3Dalice%3BPWD%3D{}%3BServer%3Dserver",
    ],
)
def test_a_secret_in_an_address_is_hidden_wherever_it_is_shown(variable, address, monkeypatch):
    monkeypatch.setenv(variable, address := address.format("Hunter2Hunter2"))
    said = redact(f"Refused {address}, for 'Hunter2Hunter2' or hunter2hunter2.")
    assert "unter2" not in said and said.startswith("Refused") and said.endswith("or ***.")


def test_any_password_is_hidden_in_any_spelling_and_in_pieces(monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        words = ["".join(rng.choices("QXZJ", k=rng.randint(2, 9))) for _ in range(3)]
        password = "".join(word + rng.choice("/?#@:%'\"\\ é&=+!$") for word in words)
        for typed in (password, quote(password, safe="")):
            monkeypatch.setenv("MLFLOW_TRACKING_URI", address := f"http://alice:{typed}@server")
            forms = [address, password, quote(password), quote(typed), repr(password)]
            parts = urlsplit(address)
            forms += [json.dumps(password), parts.netloc, parts.path, parts.query, parts.fragment]
            said = redact(" | ".join(forms))
            assert not set("QXZJ") & set(said), (typed, said)


@pytest.mark.parametrize(
    "variable", ["MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN"]
)
def test_shortening_leaves_no_half_of_a_secret(variable, monkeypatch):
    monkeypatch.setenv(variable, "QXZJ  QXZJQXZJ\n")
    for before in range(130, 170):
        error = OSError("a" * before + repr("QXZJ  QXZJQXZJ\n") + "b" * (300 - before))
        assert not set("QXZJ") & set(redacted_brief(error))


def test_credentials_from_elsewhere_are_known_by_their_place():
    said = redact("via http://me:Hunter2@proxy, 'Basic YTpiYw==', Bearer hf_abc, /f?a=1&sig=Zz9")
    assert said == "via http://***@proxy, 'Basic ***', Bearer ***, /f?a=1&sig=***"


def test_the_rest_of_a_message_stays_readable(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://alice:e@server:5000/?timeout=5")
    text = "Basic authentication failed at server:5000 for hf://me/net@v1/model.onnx, try 5"
    assert redact(text) == text


def test_other_libraries_logs_are_redacted_for_a_while(monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", token := "Hunter2Hunter2")
    factory = logging.getLogRecordFactory()
    with redacted_logs():
        logging.getLogger("other").error("Sent %s", token, exc_info=ValueError(token))
    assert "Sent ***" in caplog.text and "ValueError: ***" in caplog.text
    assert token not in caplog.text and logging.getLogRecordFactory() is factory
