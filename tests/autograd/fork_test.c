// A child can go backward although another thread was inside autograd's lock at the fork.

#define _GNU_SOURCE

#include <pthread.h>
#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>

#include "keyrail/keyrail.h"
#include "tests/embedding/require.h"

static const KrApi* api;
static sem_t inside;
static sem_t forking;

static KrValue call(const char* name, const KrValue* args, int32_t num_args) {
  KrValue result = kr_none();
  REQUIRE_OK(api->call(api->op_find(name), args, num_args, &result));
  return result;
}

// A node is visited under the lock. This stays there until well after the fork has begun.
static void linger(KrObject* held, void* context) {
  (void)held, (void)context;
  sem_post(&inside);
  sem_wait(&forking);
  usleep(100000);
}

static void* visit(void* node) {
  ((KrObject*)node)->type->visit(node, linger, NULL);
  return NULL;
}

static void announce_fork(void) { sem_post(&forking); }

static double gradient(KrValue y, KrValue x) {
  call("autograd::backward", (KrValue[]){kr_list(&y, 1)}, 1);
  KrValue grad = call("autograd::get_grad", &x, 1);
  const double number = call("item", &grad, 1).as.f;
  api->value_release(&grad);
  return number;
}

int main(void) {
  api = keyrail_get_api(KR_ABI_VERSION);
  REQUIRE_OK(api->plugin_load_default());
  REQUIRE(sem_init(&inside, 0, 0) == 0 && sem_init(&forking, 0, 0) == 0);
  REQUIRE(pthread_atfork(announce_fork, NULL, NULL) == 0);

  KrValue x = call("full", (KrValue[]){kr_list(NULL, 0), kr_float(2)}, 2);
  call("autograd::set_requires_grad", (KrValue[]){x, kr_bool(1)}, 2);
  KrValue y = call("negative", &x, 1);
  KrValue node = call("autograd::grad_fn", &y, 1);

  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, visit, node.as.object) == 0);
  sem_wait(&inside);
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(gradient(y, x) == -1 ? 0 : 1);
  }
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  REQUIRE(pthread_join(thread, NULL) == 0);
  REQUIRE(gradient(y, x) == -1);

  api->value_release(&node);
  api->value_release(&y);
  api->value_release(&x);
  return 0;
}
