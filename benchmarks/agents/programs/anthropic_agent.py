"""Run an agent on the Messages API with the tool runner of Anthropic's SDK."""

from anthropic import Anthropic, beta_tool
from common import MAX_TURNS, MODEL, PROMPT, TOOLS

runner = Anthropic().beta.messages.tool_runner(
    model=MODEL,
    max_tokens=4096,
    messages=[{"role": "user", "content": PROMPT}],
    tools=[beta_tool(tool) for tool in TOOLS],
    max_iterations=MAX_TURNS,
    stream=True,
    thread=False,  # by default, the runner stores the history at the provider
)
print("".join(block.text for block in runner.until_done().content if block.type == "text"))
