"""`make peers`: builds llama.cpp, vLLM and OpenVINO GenAI, and times hookhost against them."""
