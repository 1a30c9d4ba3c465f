"""The delta-rule layers of Qwen3-Next, Qwen3.5 and Kimi Linear."""
