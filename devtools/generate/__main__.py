from devtools.generate.files import generated_files
from devtools.paths import ROOT

for name, text in generated_files().items():
    (ROOT / name).write_text(text)
