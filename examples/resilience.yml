# A GitHub Actions workflow for the repository of your model: copy it to .github/workflows/.
# docs/tutorials/chaos-test.md has the two files that it runs.
name: resilience
on: [push, pull_request]
permissions:
  contents: read
jobs:
  chaos:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      FOGWARD_GIT: ${{ vars.FOGWARD_GIT }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: pip install "fogward[cloud] @ git+$FOGWARD_GIT" pytest
      - run: python build_model.py
      - run: pytest --junitxml=chaos.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: chaos-tests
          path: chaos.xml
