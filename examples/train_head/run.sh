#!/usr/bin/env bash
# Usage: run.sh FOLDER
# Captures SmolLM2-135M-Instruct, and trains an EAGLE3 head for it on the CPU, in FOLDER/head.
set -euo pipefail
here=$(dirname "$0")
folder=${1:?name a folder for the prompts, the states and the head}
model=HuggingFaceTB/SmolLM2-135M-Instruct

if [ ! -e "$folder/trainer/.installed" ]; then
    python3 -m venv "$folder/trainer"
    "$folder/trainer/bin/pip" install --quiet --requirement "$here/requirements.txt"
    "$folder/trainer/bin/pip" install --quiet --no-deps speculators==0.9.0
    touch "$folder/trainer/.installed"
fi

python3 "$here/make_prompts.py" "$folder" --count "${PROMPTS:-1500}"
outrider capture "$model" "$folder/train.jsonl" --output-directory "$folder/states" \
    --max-tokens 128 --temperature 0 --max-model-len 512 --max-num-seqs 64

"$folder/trainer/bin/python" "$here/train.py" --minutes "${MINUTES:-30}" \
    --verifier-name-or-path "$model" --data-path "$folder/states" --save-path "$folder/head" \
    --draft-vocab-size 8192 --total-seq-len 1024 --ttt-steps 2 --lr 0.002
