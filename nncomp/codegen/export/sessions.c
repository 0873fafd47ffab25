/* Sessions. This follows interface.c in one source file. */

struct ${name}_session {
    ${name}_model *model;
    pthread_mutex_t lock;
    results owned;
    struct state states[STATES + 1];
};

int ${name}_state_count(void) { return STATES; }

const nncomp_tensor_info *${name}_state(int index) {
    return index >= 0 && index < STATES ? &states[index].info : NULL;
}

static int find_state(const char *name) {
    for (int i = 0; name && i < STATES; i++)
        if (!strcmp(name, states[i].info.name)) return i;
    return fail("there is no state '%.200s'", name ? name : "(NULL)"), -1;
}

/* Its sizes, of which an unbound one is 0; and its bytes. */
static int64_t sizes_of(const struct state *state, const nncomp_tensor_info *info, int64_t *shape) {
    int64_t bytes = info->bits / 8;
    for (int axis = 0; axis < info->rank; axis++) bytes *= shape[axis] = state->shape[axis] < 0 ? 0 : state->shape[axis];
    return bytes;
}

/* Between row-major order and the state's own, which has one axis moved to the front. */
static void copy_state(int i, const int64_t *shape, char *stored, char *plain, int is_read) {
    int axis = states[i].outer_axis;
    int64_t count = 1, length = axis ? shape[axis] : 1, run = states[i].info.bits / 8;
    for (int at = 0; at < axis; at++) count *= shape[at];
    for (int at = axis ? axis + 1 : 0; at < states[i].info.rank; at++) run *= shape[at];
    for (int64_t outer = 0; outer < length && run && count; outer++)
        for (int64_t inner = 0; inner < count; inner++) {
            char *own = stored + (outer * count + inner) * run, *other = plain + (inner * length + outer) * run;
            memcpy(is_read ? other : own, is_read ? own : other, run);
        }
}

static void release_states(struct state *held) {
    for (int i = 0; i < STATES; i++) nncomp_release(&held[i].now), nncomp_release(&held[i].next);
}

/* Copies of `source`, or without one, the first values. On failure it holds no memory. */
static int fill_states(const struct variant *variant, struct state *held, const struct state *source) {
    for (int i = 0; i < STATES; i++) {
        int64_t shape[NNCOMP_MAX_RANK], offset = variant->initial[i];
        const char *data = source ? source[i].now.memory : offset < 0 ? NULL : (const char *)variant->weights + offset;
        memcpy(held[i].shape, source ? source[i].shape : states[i].start, sizeof shape);
        int64_t bytes = sizes_of(held + i, &states[i].info, shape);
        if (!data) continue; /* the first call makes the zeros */
        if (!nncomp_reserve(&held[i].now, bytes)) return release_states(held), lack_memory();
        memcpy(held[i].now.memory, data, source && bytes > source[i].now.bytes ? source[i].now.bytes : bytes);
    }
    return 0;
}

static ${name}_session *new_session(${name}_model *model, const struct state *source) {
    ${name}_session *session = calloc(1, sizeof *session);
    if (!session) return lack_memory(), NULL;
    session->model = model, pthread_mutex_init(&session->lock, NULL);
    return fill_states(model->variant, session->states, source) ? free(session), NULL : session;
}

${name}_session *${name}_session_create(${name}_model *model) {
    return model ? new_session(model, NULL) : (fail("an argument is NULL"), NULL);
}

${name}_session *${name}_session_copy(${name}_session *session) {
    if (!session) return fail("an argument is NULL"), NULL;
    pthread_mutex_lock(&session->lock);
    ${name}_session *copy = new_session(session->model, session->states);
    pthread_mutex_unlock(&session->lock);
    return copy;
}

void ${name}_session_destroy(${name}_session *session) {
    if (!session) return;
    release_states(session->states), free_results(session->owned);
    pthread_mutex_destroy(&session->lock), free(session);
}

int ${name}_session_reset(${name}_session *session) {
    if (!session) return fail("an argument is NULL");
    ${name}_session *fresh = new_session(session->model, NULL);
    if (!fresh) return OUT_OF_MEMORY;
    pthread_mutex_lock(&session->lock);
    release_states(session->states);
    memcpy(session->states, fresh->states, sizeof session->states);
    pthread_mutex_unlock(&session->lock);
    return free(fresh), 0;
}

int ${name}_session_run(${name}_session *session, const char *function, const nncomp_tensor *inputs, nncomp_tensor *outputs) {
    if (!session) return fail("an argument is NULL");
    pthread_mutex_lock(&session->lock);
    int status = run_tensors(session->model, function, session->states, &session->owned, inputs, outputs);
    pthread_mutex_unlock(&session->lock);
    return status;
}

static int get_state(struct state *state, int i, nncomp_tensor *tensor) {
    const nncomp_tensor_info *info = &states[i].info;
    int64_t shape[NNCOMP_MAX_RANK], bytes = sizes_of(state, info, shape);
    for (int axis = 0; axis < info->rank && tensor->data; axis++)
        if (tensor->shape[axis] != shape[axis] && (tensor->shape[axis] || info->shape[axis] < 0))
            return fail_at("state", info, "has size %" PRId64 " on axis %d, not %" PRId64, shape[axis], axis, tensor->shape[axis]);
    if (tensor->data && !nncomp_reserve(&state->now, bytes)) return lack_memory();
    if (tensor->data) copy_state(i, shape, state->now.memory, tensor->data, 1);
    return memcpy(tensor->shape, shape, info->rank * sizeof *shape), 0;
}

static int set_state(struct state *state, int i, nncomp_tensor *tensor) {
    const nncomp_tensor_info *info = &states[i].info;
    int64_t bytes;
    fill_fixed_sizes(tensor, info);
    for (int axis = 0; axis < info->rank; axis++)
        if (info->shape[axis] >= 0 && tensor->shape[axis] != info->shape[axis])
            return fail_at("state", info, "must have size %" PRId64 " on axis %d, got %" PRId64, info->shape[axis], axis, tensor->shape[axis]);
    if (check_address("state", info, tensor, &bytes)) return CHECK_FAILED;
    if (!bytes) nncomp_release(&state->now);
    else if (!nncomp_reserve(&state->now, bytes)) return lack_memory();
    else copy_state(i, tensor->shape, state->now.memory, tensor->data, 0);
    for (int axis = 0; axis < info->rank; axis++) /* an axis that starts unbound is so again if it is empty */
        state->shape[axis] = tensor->shape[axis] || states[i].start[axis] >= 0 ? tensor->shape[axis] : -1;
    return 0;
}

static int on_state(${name}_session *session, const char *name, nncomp_tensor *tensor, int (*act)(struct state *, int, nncomp_tensor *)) {
    if (!session || !tensor) return fail("an argument is NULL");
    int i = find_state(name);
    if (i < 0) return CHECK_FAILED;
    pthread_mutex_lock(&session->lock);
    int status = act(session->states + i, i, tensor);
    pthread_mutex_unlock(&session->lock);
    return status;
}

int ${name}_session_get_state(${name}_session *session, const char *name, nncomp_tensor *tensor) {
    return on_state(session, name, tensor, get_state);
}

int ${name}_session_set_state(${name}_session *session, const char *name, const nncomp_tensor *tensor) {
    nncomp_tensor own = tensor ? *tensor : (nncomp_tensor){0};
    return on_state(session, name, tensor ? &own : NULL, set_state);
}
