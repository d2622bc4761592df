"""Suggesting a MIG profile that fits."""

_PREFIX = "nvidia.com/mig-"
# Largest first. A suggestion comes from the same GPU model as the profile asked for.
_PROFILES_BY_MODEL = (
    ("7g.80gb", "4g.40gb", "3g.40gb", "2g.20gb", "1g.20gb", "1g.10gb"),  # A100 and H100, 80 GB
    ("7g.40gb", "4g.20gb", "3g.20gb", "2g.10gb", "1g.5gb"),  # A100, 40 GB
    ("7g.94gb", "4g.47gb", "3g.47gb", "2g.24gb", "1g.24gb", "1g.12gb"),  # H100 NVL
    ("7g.141gb", "4g.71gb", "3g.71gb", "2g.35gb", "1g.35gb", "1g.18gb"),  # H200
    ("4g.24gb", "2g.12gb", "1g.6gb"),  # A30
)


def smaller_profile_advice(resource: str, *, most_mib: int) -> str:
    advice = f"Ask for a smaller profile, of {most_mib // 1024}gb or less"
    for profiles in _PROFILES_BY_MODEL:
        if resource.removeprefix(_PREFIX) in profiles:
            for profile in profiles:
                if int(profile.partition(".")[2].removesuffix("gb")) * 1024 <= most_mib:
                    return f"{advice}, such as {_PREFIX}{profile}"
    return advice
