# A GitHub Actions job. It needs a runner that can reach the store, and read-only credentials.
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
