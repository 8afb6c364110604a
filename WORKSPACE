workspace(name = "keyrail")

load("//third_party:repositories.bzl", "keyrail_repositories")

keyrail_repositories()

register_toolchains("@toolchain//:cc")
