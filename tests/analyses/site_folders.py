"""A simulated site with a policy of its own."""


def site_folder(parent, name, frame, policy):
    folder = parent / name
    folder.mkdir()
    frame.to_csv(folder / "rows.csv", index=False)
    settings = f'name = "{name}"\npolicy = "{policy}"\n[data]\nfile = "rows.csv"\n[variables]\n'
    (folder / "site.toml").write_text(settings + "".join(f"{each} = {{}}\n" for each in frame))
    return folder
