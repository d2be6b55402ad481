# A GitHub Actions job. It needs a runner that can reach the store, and read-only credentials.
# Commit jobs.manifest.json first (`jobctl manifest write`). Install jobctl from your requirements
# file with the line `jobctl @ git+URL`: the name alone is another project on PyPI.
name: preflight
on: pull_request
jobs:
  preflight:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install -r requirements.txt
      - name: Will the stored jobs survive this code?
        env:
          JOBCTL_URL: ${{ secrets.QUEUE_READ_URL }}
          JOBCTL_REGISTRY: shop.celery:app
        run: .venv/bin/jobctl preflight --markdown >> "$GITHUB_STEP_SUMMARY"
  # A service that is not in Python exports its payload types as JSON Schema.
  preflight-node:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - run: npm ci && node schemas.js # or: go run ./cmd/schemas
      # That file has only the line for jobctl.
      - run: python3 -m venv .venv && .venv/bin/pip install -r jobctl-requirements.txt
      - name: Will the stored jobs survive this code?
        env:
          JOBCTL_URL: ${{ secrets.QUEUE_READ_URL }}
          JOBCTL_REGISTRY: schemas
        run: .venv/bin/jobctl preflight --markdown >> "$GITHUB_STEP_SUMMARY"
