# Published by BEAR's authors (Wiland, Ploner and Akbik 2024) at lm-pub-quiz.github.io: accuracy on
# all of BEAR's facts, as the mean of the three templates. We did not measure these.
GPT-2: 0.135
BERT-base cased: 0.184
GPT-2 medium: 0.190
SmolLM2-135M: 0.199
GPT-2 XL: 0.262
SmolLM2-360M: 0.277
OPT-1.3B: 0.315
SmolLM2-1.7B: 0.409
OPT-6.7B: 0.438
Mamba-2.8B: 0.462
OPT-30B: 0.479
Gemma-2B: 0.515
Phi-4: 0.605
Llama-2-7B: 0.624
Gemma-7B: 0.637
Llama-3-8B-Instruct: 0.641
Mistral-7B-v0.1: 0.654
Llama-2-13B: 0.669
Llama-3-8B: 0.686
