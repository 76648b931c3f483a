"""What is hidden in a job's text, and what stays. tests/safety/test_secrets.py has a real job."""

import pytest

from fr_otel import scrub as module
from fr_otel.scrub import scrub, scrubbed

# § stands for the secret.
SECRET = "Zq7Xw9Kp2Lm4Vb6Nc8Rt1Ys3Hd5Jf0Ga"
HIDES = {
    "403 for url: https://s3.example/a.pt?X-Amz-Credential=§&X-Amz-Signature=§ (try 2)": (
        "403 for url: https://s3.example/a.pt?X-Amz-Credential=***&X-Amz-Signature=*** (try 2)"
    ),
    "Max retries exceeded with url: /a.pt?sv=1&sig=§ (Caused by": (
        "Max retries exceeded with url: /a.pt?sv=***&sig=*** (Caused by"
    ),
    "cannot reach postgres://me:§@db:5432/x.": "cannot reach postgres://***@db:5432/x.",
    "s3://key:§/§@bucket/a": "s3://***@bucket/a",
    "redis://:a@§@cache": "redis://***@cache",
    "zip://a::https://me:§@host/b.zip": "zip://a::https://***@host/b.zip",
    "curl -u me:§ host": "curl -u me:*** host",
    "--token §  --epochs 3": "--token ***  --epochs 3",
    "['tool', '--api-key', '§', '--fast']": "['tool', '--api-key', '***', '--fast']",
    "['curl', '-H', 'Authorization: Bearer §', 'x']": "['curl', '-H', 'Authorization: Bearer ***', 'x']",
    "Authorization: AWS4-HMAC-SHA256 Credential=§, Signature=§\nHost: a": "Authorization: ***\nHost: a",
    "[(b'x-api-key', b'§')]": "[(b'x-api-key', b'***')]",
    "auth=('me', '§'), timeout=3": "auth=('***'), timeout=3",
    **{
        text: text.replace("§", "***")
        for text in (
            "https://host/a?§",
            "https://host/cb#access_token=§",
            "WANDB_API_KEY=§ AWS_SECRET_ACCESS_KEY=§ OPENAI_KEY=§ DB_PASS=§ python train.py",
            "Config(lr=0.1, hf_token='§', max_tokens=512)",
            '{"client_secret": "§", "user": "me"}',
            r"{\"password\": \"§\", \"user\": \"me\"}",
            "os.environ['HF_TOKEN'] = '§'",
            "password: §",
            "Incorrect API key: §.",
            "Cookie: §",
            "{'Authorization': 'Basic §', 'Accept': 'json'}",
            "<AWSAccessKeyId>§</AWSAccessKeyId><SignatureProvided>§</SignatureProvided>",
            "AccountName=a;AccountKey=§",
            "Invalid user token hf_§ for this repository",
            r"first line\nghp_§",
            "sk-§, xoxb-§ and glpat-§",
            "sent Bearer § and eyJ§",
            "POST https://hooks.slack.com/§ failed",
            "-----BEGIN RSA PRIVATE KEY-----§-----END RSA PRIVATE KEY-----",
        )
    },
}
KEEPS = [
    "Connection closed by peer [10.0.0.2]:4431; store at tcp://[::1]:29500, or tcp://node-1:29500.",
    "404 for https://huggingface.co/org/model/resolve/main/a.bin and hf://datasets/org/set@main/x",
    "max_tokens=512, pad_token_id=0, eos_token='</s>', tokenizer=Fast, token=None",
    "ExpiredToken: The provided token has expired. A bearer token is required.",
    "hf_hub_download() got hf_config in task-12345678 of flask-A1B2C3D4E5",
    "KeyError: 'token'",
    "columns ['token', 'label'] differ; signature: (x, y)",
    "Missing key(s) in state_dict: key=layer.0.weight",
    "WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=1, Timeout(ms)=600000) ran for 600012 milliseconds",
    "is it set? PWD=/data --use-token --fast",
]


@pytest.mark.parametrize("text", HIDES)
def test_a_secret_is_hidden_and_the_rest_stays(text):
    assert scrub(text.replace("§", SECRET)) == HIDES[text]
    assert scrub(HIDES[text]) == HIDES[text]


# Cut short, a password with an @ in it cannot be told from a host.
@pytest.mark.parametrize("text", [text for text in HIDES if "@§" not in text])
def test_text_that_was_cut_anywhere_shows_no_more_than_the_start_of_a_secret(text):
    text = text.replace("§", SECRET)
    for end in range(len(text)):
        assert SECRET[:8] not in scrub(text[:end]) + scrub(text[:end] + "…"), text[:end]
        assert SECRET[:2] not in scrubbed(text, end + 1)


@pytest.mark.parametrize("text", KEEPS)
def test_text_without_a_secret_stays_as_it_is(text):
    assert scrub(text) == text


def test_a_line_from_the_middle_of_a_private_key_is_hidden():
    assert scrub(SECRET * 2) == "***"


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    monkeypatch.setenv("TOKENIZER", "sentencepiece")
    monkeypatch.setattr(module, "_secret_variables", module._secret_variables.__wrapped__)
    assert (
        scrub(f"sentencepiece refuses {SECRET}, and {SECRET[:12]}…") == "sentencepiece refuses ***, and ***"
    )


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "://",
        "://a:",
        "?a",
        "&a=",
        "token",
        "token=",
        "token: a ",
        "token='\\",
        "-u a",
        "hf_",
        "asia",
        "eyJ",
    ],
)
def test_hostile_text_is_scrubbed_in_one_pass(piece):
    """A pattern that scanned again from each place would need hours."""
    assert scrub(f"= {piece * (100_000 // len(piece))}\npassword={SECRET}").count(SECRET) == 0
