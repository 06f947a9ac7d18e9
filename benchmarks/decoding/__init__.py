"""Language models and other stateful networks, run step by step."""
