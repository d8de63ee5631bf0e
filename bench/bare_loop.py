"""A minimal tool loop on the OpenAI SDK: the baseline for every framework's overhead."""

PROMPT = "Count."
_PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "calculate", "parameters": _PARAMETERS}}]


async def run(client):
    messages = [{"role": "user", "content": PROMPT}]
    while True:
        reply = await client.chat.completions.create(
            model="scripted", messages=messages, tools=_TOOLS
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.to_dict())
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "1"})
