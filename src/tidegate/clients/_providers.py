"""All that differs from one provider to the next. Each entry names the pages and the SDK's types that it follows."""

import functools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple


class Provider(NamedTuple):
    sign: str = ""  # A pattern for its requests' "HOST PATH USER-AGENT".
    tokens: Callable[[int, int], int] = operator.add  # What its `tokens` count, of the input and the most output.
    counts_cached: bool = True  # Whether input that is read from its cache counts as tokens.
    # A pattern for its quotas that refill steadily, and whose reset is the time until they are full.
    refilling: str = r"x-ratelimit-remaining-(project-)?(requests|tokens)$|anthropic-"
    ignored: str = "$"  # A pattern for quotas that say nothing of use.
    final: tuple[str, ...] = ()  # Patterns for the bodies of its refusals that waiting will not cure.
    overloaded: tuple[str, ...] = ()  # And of its 429s that are about its own capacity, and not the caller's rate.


# developers.openai.com/api/docs/guides: rate-limits, error-codes and flex-processing. It is also the guess for servers
# that copy its API, such as vLLM, which state no limits, and answer 503 or slow down.
OPENAI = Provider(
    tokens=max,
    final=(
        "insufficient_quota|credit_balance_exhausted|_(spend|usage)_limit_exceeded|billing_(hard_limit|not_active)",
        "available credits|spending limit|insufficient (balance|credit|funds)",  # Among those that copy it.
        "request too large",  # For the whole limit.
        "resource.unavailable",  # Flex processing has no capacity.
    ),
)
PROVIDERS = (
    # platform.claude.com/docs/en: api/rate-limits and build-with-claude/fast-mode. Its combined `tokens` headers are
    # the sum of those for input and output, or a copy of the tighter.
    Provider(
        r"/messages\b|/anthropic/",
        counts_cached=False,
        ignored="anthropic-ratelimit-tokens|anthropic-priority",
        final=("enforced_spend_limit_reached|monthly spend limit|limit of 0 ",),
    ),
    # docs.aws.amazon.com/bedrock/latest/userguide/quotas-token-burndown.html. It states no limits and no pauses.
    Provider(r"/model/.+/(invoke|converse)", counts_cached=False, final=("too many tokens per day",)),
    # learn.microsoft.com/azure/ai-services/openai/how-to/quota. Its tokens start again each minute. It judges requests
    # by 1 or 10 s, whatever its headers say.
    Provider(r"\.azure\.com |/openai/deployments/|AzureOpenAI", refilling="$", ignored=".*-requests"),
    # console.groq.com/docs/rate-limits. Its headers for requests are of the day; only refusals show the minute's limit.
    Provider(r"\.groq\.com |Groq/", final=("capacity_exceeded",)),
    # ai.google.dev/gemini-api/docs/rate-limits, google.rpc.QuotaFailure, and cloud.google.com/vertex-ai/generative-ai/
    # docs/error-code-429. They send no headers. A quota of the day, or of 0, comes with a `retryDelay` of under a
    # minute all the same. "Try again later" is for Vertex's shared pool.
    Provider(
        r"\.googleapis\.com |google-genai",
        final=(r'"quotaId\W+\w*PerDay|limit: 0\b|spending cap|credits are depleted',),
        overloaded=(r"error-code-429|Resource exhausted\W+[Pp]lease try again later",),
    ),
    OPENAI,
)

# A gateway passes on the errors of whichever provider is behind it, so each is looked for in any refusal.
FINAL_ERRORS = re.compile("|".join(pattern for each in PROVIDERS for pattern in each.final), re.IGNORECASE)
OVERLOAD_ERRORS = re.compile("|".join(pattern for each in PROVIDERS for pattern in each.overloaded))
# google.rpc.RetryInfo, and then the messages of OpenAI and Groq, and of Azure.
PAUSE_IN_BODY = re.compile(r"(?:retryDelay\W+|try again in |retry after (?=\d+ second))([\d.hms]*[\ds])", re.IGNORECASE)
PAUSE_IN_MS = ("retry-after-ms", "x-ms-retry-after-ms")  # OpenAI's and Azure's.

# docs.github.com/en/rest/using-the-rest-api/rate-limits-for-the-rest-api. Only its body tells a 403 for a secondary
# limit from one for want of permission.
GITHUB_HEADERS = ("x-github-request-id", "x-ratelimit-resource")
GITHUB_REFUSAL, GITHUB_PAUSE = "secondary rate limit", 60

# Requests, from the SDKs' types. The names are those of OpenAI, Anthropic, Gemini, Bedrock's models and then servers.
MODEL_IN_PATH = re.compile(r"/model/(.+)/(?:invoke|converse)|/(?:models|deployments)/([^/:]+)")
_KINDS_OF_PATH = {
    "free": r"/count[_-]tokens|/input_tokens|:(count|compute)Tokens|/tokenize|/threads/[^/]+/messages",
    "billed later": r"/(batches|runs|async-invoke|batchPredictionJobs|fine_tuning/jobs)|:(batchGenerate|asyncBatch)\w+",
    "input only": r"/(embed|embeddings|moderations|rerank|score|classify|assistants|cachedContents)"
    r"|:\w*[eE]mbedContents?|(embed|rerank)[^/]*(/invoke|:predict)",
    "media": r"/(videos|images/\w+|audio/speech)|(stability|canvas|image|veo)[^/]*(/invoke|:predict\w*)",
    "model": r"/(completions|responses|messages|interactions|(invoke|converse)[\w-]*|audio/\w+)"
    r"|:\w*([gG]enerate|[pP]redict)\w*",
}
PROMPTS = {"messages", "input", "prompt", "contents", "inputText", "inputs"}
SETTINGS = ("generationConfig", "generation_config", "inferenceConfig", "textGenerationConfig", "options", "parameters")
MOST_OUTPUT = {
    "max_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens_to_sample", "maxOutputTokens", "maxTokens",
    "maxTokenCount", "max_gen_len", "max_new_tokens", "num_predict", "n_predict",
}  # fmt: skip
CHOICES = {"n", "best_of", "candidateCount", "candidate_count", "num_generations"}
TIER_FIELDS, OWN_TIERS = ("speed", "service_tier", "serviceTier"), ("fast", "flex")  # They are refused by themselves.
TIER_HEADER = "x-vertex-ai-llm-shared-request-type"
ANY_OUTPUT = 1_048_576  # Tokens: a whole context, and so the most that any reply is taken to have.
MEDIA_OUTPUT = 32_768  # For an image, a video or speech.
# The most that a model writes in a call with no cap, with its thinking, by litellm's list of models. The first match
# counts. Any other model may write until its context is full, as vLLM lets it.
_LONGEST_OUTPUTS = {
    r"gpt-4([.-]?1\b|-32k)": 32_768,
    r"gpt-(3\.?5|4o|4-|4$)": 16_384,
    r"gemini-[1-3]\b": 65_536,
    r"gpt-5-pro": 272_000,
    r"gpt-(5|6|oss)|\bo[134]\b|claude|amazon\.|llama-?3": 131_072,
    "": ANY_OUTPUT,
}
# A request, or the start of a stream, whose model may think without showing it. The speed is above that of such models.
THINKING = re.compile(
    rb'"model":\s?"([^"]*/)?(gpt-[5-9]|o\d|gemini|grok)|"(reasoning_)?effort":\s?"(?!none)|"thinking":\s?\{(?![^}]*disab)'
)
TOKENS_A_SECOND = 300
CACHE_MARKS = re.compile(rb'"cache(?:_control|Point)"')
LINKS = {"url", "image_url", "file_url", "file_id", "file_data", "fileUri", "file_uri", "uri", "images"}
TEXTS = {"content", "text", "input", "prompt", "system", "instructions", "output", "inputText", "inputs"}
MEDIA_TYPES = {"media_type", "mimeType", "mime_type", "format"}
TEXT_DOCUMENT = re.compile("text/|application/(json|xml)|(txt|md|csv|html)$")
CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")

# Responses: openai's CompletionUsage and ResponseUsage, anthropic's BetaUsage, google-genai's
# GenerateContentResponseUsageMetadata and interactions' Usage, and Bedrock's TokenUsage, metrics and headers.
USAGE = re.compile(r'"(?:usage|usageMetadata|usage_breakdown|amazon-bedrock-invocationMetrics)"\s{0,20}:\s{0,20}(?=\{)')
COUNT_HEADER = "x-amzn-bedrock-input-token-count"
COUNTS = {
    "input": "prompt_tokens input_tokens promptTokenCount total_input_tokens inputTokens inputTokenCount "
    "x-amzn-bedrock-input-token-count",
    "tool_input": "toolUsePromptTokenCount total_tool_use_tokens",
    "cached_within": "cached_tokens cachedContentTokenCount total_cached_tokens",  # A part of the input.
    "written_within": "cache_write_tokens",
    "cached": "cache_read_input_tokens cacheReadInputTokens cacheReadInputTokenCount "
    "x-amzn-bedrock-cache-read-input-token-count",
    "written": "cache_creation_input_tokens cacheWriteInputTokens cacheWriteInputTokenCount "
    "x-amzn-bedrock-cache-write-input-token-count",
    "output": "completion_tokens output_tokens candidatesTokenCount total_output_tokens outputTokens outputTokenCount "
    "x-amzn-bedrock-output-token-count",
    "total": "total_tokens totalTokenCount totalTokens",
}
WRITTEN_TEXT = re.compile(
    r'"(?:content|text|delta|thinking|reasoning|reasoning_content|arguments|partial_json|input|refusal|response'
    r'|completion|generation|outputText)"\s{0,20}:\s{0,20}"((?:[^"\\]++|\\.)++)"'
)


@functools.lru_cache(256)
def provider_of(host: str, path: str, agent: str) -> Provider:
    return next(each for each in PROVIDERS if re.search(each.sign, f"{host} {path} {agent}"))


@functools.lru_cache(256)
def longest_output(model: str) -> int:
    return next(tokens for name, tokens in _LONGEST_OUTPUTS.items() if re.search(name, model, re.IGNORECASE))


@functools.lru_cache(256)
def kind_of_path(path: str) -> str | None:
    return next((kind for kind, ending in _KINDS_OF_PATH.items() if re.search(f"({ending})$", path)), None)
