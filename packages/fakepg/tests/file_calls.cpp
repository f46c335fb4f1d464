// Makes one system call on files without libc's help, and prints its result or its error.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace {

long opened(const char* path, int flags) {
  return syscall(SYS_openat, AT_FDCWD, path, flags, 0644);
}

long written(const char* path, int flags) {
  const long file = opened(path, flags);
  return file < 0 ? file : syscall(SYS_write, file, "from C", 6);
}

long call(const char* name, const char* first, const char* second) {
  const auto is = [&](const char* other) { return !strcmp(name, other); };
  const timespec times[] = {{5, 0}, {7, 0}};
  if (is("write")) return written(first, O_WRONLY | O_CREAT | O_TRUNC);
  if (is("update")) return written(first, O_RDWR | O_NOFOLLOW);
  if (is("create")) return written(first, O_WRONLY | O_CREAT | O_EXCL);
  if (is("empty")) return opened(first, O_RDONLY | O_TRUNC) < 0 ? -1 : 0;
  if (is("ensure")) return opened(first, O_RDONLY | O_CREAT) < 0 ? -1 : 0;
  if (is("unlink")) return syscall(SYS_unlinkat, AT_FDCWD, first, 0);
  if (is("rmdir")) return syscall(SYS_unlinkat, AT_FDCWD, first, AT_REMOVEDIR);
  if (is("mkdir")) return syscall(SYS_mkdirat, AT_FDCWD, first, 0755);
  if (is("rename")) return syscall(SYS_renameat2, AT_FDCWD, first, AT_FDCWD, second, 0);
  if (is("noreplace")) return syscall(SYS_renameat2, AT_FDCWD, first, AT_FDCWD, second, 1);
  const long file = opened(first, O_RDONLY);
  if (file < 0) return file;
  if (is("fchmod")) return syscall(SYS_fchmod, file, 0750);
  if (is("futimens")) return syscall(SYS_utimensat, file, nullptr, times, 0);
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%ld", file);
  return written(link, O_WRONLY | O_APPEND);
}

}  // namespace

int main(int, char** words) {
  const long result = call(words[1], words[2], words[3]);
  printf("%ld\n", result < 0 ? -errno : result);
}
