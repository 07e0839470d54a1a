import os

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false"
)
os.environ.pop("LANGCACHE_MODE", None)
